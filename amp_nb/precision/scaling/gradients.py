"""Moves the `.grad` of a pass's tensors into scaled units and back. Powers of two make that exact."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat import kernels
from amp_nb.state.containers import map_tensors, tensors_in

Factor = float | Tensor  # a tensor while only the device knows the loss scale

_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_FUSED_DEVICES = ("cpu", "cuda")


def real_values(gradient: Tensor) -> Tensor:
    """A dense, real tensor that shares the gradient's memory."""
    if type(gradient) is not Tensor and hasattr(gradient, "to_local"):
        gradient = gradient.detach().to_local()  # type: ignore[attr-defined]
    if gradient.layout is not torch.strided:
        gradient = kernels.stored_values(gradient.detach())
    if gradient.is_complex():
        gradient = torch.view_as_real(gradient.conj() if gradient.is_conj() else gradient)
    return gradient.detach() if gradient.requires_grad else gradient


def peak(gradient: Tensor) -> Tensor:
    """The largest magnitude, as a scalar on the same device. It is not finite if any value is not.

    `abs()` and `isfinite()` would each need as much memory again as the gradient has.
    """
    values = real_values(gradient)
    if not values.numel():
        return values.new_zeros((), dtype=torch.float32)
    if values.device.type == "xla":  # there amax() without dims reduces nothing, and reductions pass over NaN
        return torch.where(values.isnan().any(), math.nan, values.abs().max())
    return torch.maximum(values.amax(), -values.amin())


def largest(gradients: Iterable[Tensor | None]) -> float:
    """The largest magnitude among them all, which is not finite if any value is not."""
    found = any_of([peak(gradient).float() for gradient in gradients if gradient is not None])
    return 0.0 if found is None else found.item()


def all_finite(outputs: Iterable[object]) -> bool:
    return math.isfinite(largest(output for output in outputs if isinstance(output, Tensor)))


def not_finite(gradient: Tensor) -> Tensor:
    """A flag: a scalar on the gradient's device that is 1 if any value is not finite, and otherwise 0."""
    return peak(gradient).isfinite().logical_not().float()


def any_of(flags: Sequence[Tensor]) -> Tensor | None:
    if len(flags) < 2:
        return flags[0] if flags else None
    return torch.stack([flag.to(flags[0].device) for flag in flags]).max()


def scaled(gradient: Tensor, factor: Factor) -> Tensor:
    """A new tensor of at least 32 bits, as the factor or the result may be beyond a 16-bit range."""
    wide = gradient if gradient.dtype in _WIDE or gradient.is_complex() else gradient.float()
    return wide * (factor.to(wide.device) if isinstance(factor, Tensor) else factor)


def times(gradient: Tensor, factor: Factor) -> Tensor:
    """A new tensor of the same dtype."""
    return scaled(gradient, factor).to(gradient.dtype)


@lru_cache(maxsize=8)
def _constant(value: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, dtype=torch.float32, device=device)


def on_device(factor: Factor, device: torch.device) -> Tensor:
    return factor.to(device) if isinstance(factor, Tensor) else _constant(factor, device)


def _each(convert: Callable[[Tensor], Any], value: Any) -> Any:
    return map_tensors(
        value, lambda each: convert(each) if each.is_floating_point() or each.is_complex() else each
    )


def _groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Their gradients by device and dtype, so that one kernel serves each group."""
    groups = defaultdict(list)
    for tensor in tensors:
        if (gradient := tensor.grad) is not None:
            values = real_values(gradient)
            groups[values.device, values.dtype].append(values)
    return list(groups.values())


def _multiply(group: list[Tensor], factor: Factor) -> Tensor:
    """In place. Returns the flag of the result."""
    device = group[0].device
    # The fused kernel checks before it multiplies, so it would miss a product that overflows.
    if device.type in _FUSED_DEVICES and (isinstance(factor, Tensor) or factor <= 1):
        flag = _constant(0.0, device).clone()
        kernels.check_and_multiply_all_(group, flag, on_device(factor, device))
        return flag
    kernels.multiply_all_(group, factor)
    return torch.stack([not_finite(gradient) for gradient in group]).max()


def _share_memory(groups: list[list[Tensor]]) -> bool:
    addresses = [address for group in groups for address in map(Tensor.data_ptr, group) if address]
    return len(set(addresses)) < len(addresses)


class ScaledGradients:
    """The tensors whose `.grad` one backward pass fills. Call `add` before the pass, and `unscale` after it.

    A gradient that is already there is multiplied by the scale, so that autograd can add to it. Where it is too
    narrow for that, or part of a graph, it is set aside and added afterwards.
    """

    def __init__(self, scale: Factor, differentiable: bool, stay_wide: tuple[type[Tensor], ...] = ()) -> None:
        """A 16-bit tensor of a class in `stay_wide` gets an fp32 gradient, which keeps its small values."""
        self.scale, self._differentiable, self._stay_wide = scale, differentiable, stay_wide
        self._in_place: dict[int, Tensor] = {}
        self._set_aside: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._fleeting: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._flags: list[Tensor] = []

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._in_place or id(tensor) in self._set_aside or id(tensor) in self._fleeting

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._in_place.values(), *(tensor for tensor, _ in self._set_aside.values())]

    def add(self, tensors: Iterable[Tensor]) -> None:
        with_gradient = []
        for tensor in tensors:
            key, earlier = id(tensor), tensor.grad
            if key in self._in_place or key in self._set_aside:
                continue
            is_in_graph = self._differentiable or (earlier is not None and earlier.requires_grad)
            if is_in_graph or tensor.dtype not in _WIDE:
                self._set_aside[key], tensor.grad = (tensor, earlier), None
                continue
            self._in_place[key] = tensor
            if earlier is not None:
                with_gradient.append(tensor)
        for group in _groups(with_gradient):
            kernels.multiply_all_(group, on_device(self.scale, group[0].device))

    def add_nested(self, tensors: Iterable[Tensor]) -> None:
        """Like `add`, for an inner pass. A checkpoint's own leaves pass their gradients on, and must be freed."""
        for tensor in tensors:
            if tensor in self:
                continue
            if tensor.grad is None and not isinstance(tensor, nn.Parameter):
                self._fleeting[id(tensor)] = tensor
            else:
                self.add([tensor])

    def in_true_units(self, given: Any) -> Any:
        """For the user's code that runs inside the pass: a gradient, or tuples of them, unscaled and wide."""
        return _each(lambda gradient: scaled(gradient, 1 / self.scale), given)

    def in_scaled_units(self, result: Any, given: Any) -> Any:
        """What that code made of `given`. If it clamps, it must not hide that `given` had overflowed."""
        self._flags += [not_finite(each) for each in tensors_in(given)]
        return _each(lambda gradient: scaled(gradient, self.scale), result)

    def unscale(self) -> Tensor | None:
        """Make the gradients true again. Returns the flag of the whole pass."""
        if self._fleeting:  # those that have outlived the pass
            self._set_aside.update({key: (tensor, None) for key, tensor in self._fleeting.items()})
        inverse, groups = 1 / self.scale, _groups(self._in_place.values())
        if _share_memory(groups):  # autograd may hand views of one buffer to several leaves
            for tensor in self._in_place.values():
                tensor.grad = None if tensor.grad is None else tensor.grad.clone()
            groups = _groups(self._in_place.values())
        self._flags += [_multiply(group, inverse) for group in groups]
        for tensor, total in self._set_aside.values():
            if tensor.grad is not None:
                self._flags.append(not_finite(tensor.grad))
                true = scaled(tensor.grad, inverse)
                total = true if total is None else total + true
            self._store(tensor, total)
        return any_of(self._flags)

    def _store(self, tensor: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            tensor.grad = None
        elif isinstance(tensor, self._stay_wide) and not (gradient.is_sparse or gradient.requires_grad):
            # Assigning to .grad checks the dtype, and assigning to its .data does not. So a placeholder
            # with no memory of its own goes in first.
            tensor.grad = gradient.new_zeros((), dtype=tensor.dtype).expand(gradient.shape).detach()
            tensor.grad.data = gradient
        else:
            tensor.grad = gradient.to(tensor.dtype)

    def zero(self) -> None:
        for group in _groups(self._in_place.values()):
            kernels.zero_all_(group)
        for tensor, _ in self._set_aside.values():
            if tensor.grad is not None:
                self._store(tensor, torch.zeros_like(tensor.grad))

    def zero_if(self, flag: Tensor) -> None:
        """Zero without reading the flag. On the bits, because 0 times infinity is NaN."""
        for group in _groups(self.tensors):
            bits = _BITS[group[0].element_size()]
            keep = (flag == 0).to(group[0].device, bits)
            kernels.multiply_all_([gradient.view(bits) for gradient in group], keep)

    def drop(self) -> None:
        for tensor in [*self.tensors, *self._fleeting.values()]:
            tensor.grad = None
