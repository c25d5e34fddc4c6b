"""Moves the `.grad` of a pass's tensors into scaled units and back. Powers of two make that exact."""

import math
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter, is_

import torch
from torch import Tensor

from amp_nb.compat import kernels

_WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_CPU = torch.device("cpu")
_FUSED_DEVICES = ("cpu", "cuda")
# These run over every weight in every pass, so the usual case stays out of Python loops.
_grad, _dtype, _requires_grad = attrgetter("grad"), attrgetter("dtype"), attrgetter("requires_grad")
_kind = attrgetter("device", "dtype", "layout", "__class__")
_USUAL_KIND = (torch.float32, torch.strided, Tensor)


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
    peaks = [peak(gradient).float().cpu() for gradient in gradients if gradient is not None]
    return torch.stack(peaks).max().item() if peaks else 0.0


def all_finite(outputs: Iterable[object]) -> bool:
    return math.isfinite(largest(output for output in outputs if isinstance(output, Tensor)))


def widened(gradient: Tensor) -> Tensor:
    return gradient if gradient.dtype in _WIDE or gradient.is_complex() else gradient.float()


def times(gradient: Tensor, factor: float) -> Tensor:
    """A new tensor of the same dtype. The factor itself may be beyond a 16-bit range."""
    if gradient.dtype is torch.float32:
        return gradient * (
            _constant(factor, _CPU) if gradient.is_cpu else factor
        )  # a float costs a conversion
    return (widened(gradient) * factor).to(gradient.dtype)


def not_finite(gradient: Tensor) -> Tensor:
    return peak(gradient).isfinite().logical_not().float()


def any_of(flags: Sequence[Tensor]) -> Tensor | None:
    if len(flags) < 2:
        return flags[0] if flags else None
    return torch.stack([flag.to(flags[0].device) for flag in flags]).max()


@lru_cache(maxsize=8)
def _constant(value: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it is cached, and a later graph may have to save it
        return torch.full((), value, dtype=torch.float32, device=device)


def _multiply(group: list[Tensor], factor: float) -> Tensor | None:
    """In place. Where the fused kernel does it, the result is a scalar: 1 if any value was not finite."""
    device = group[0].device
    if device.type not in _FUSED_DEVICES:
        kernels.multiply_all_(group, factor)
        return None
    flag = _constant(0.0, device).clone()
    kernels.check_and_multiply_all_(group, flag, _constant(factor, device))
    return flag


def _by_kind(gradients: list[Tensor]) -> list[list[Tensor]]:
    kinds = set(map(_kind, gradients))
    if len(kinds) == 1 and kinds.pop()[1:] == _USUAL_KIND:
        return [gradients]
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        if (
            gradient.dtype is not torch.float32
            or gradient.layout is not torch.strided
            or type(gradient) is not Tensor
        ):
            gradient = real_values(gradient)
        groups.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    return list(groups.values())


def _shares_memory(gradients: list[Tensor]) -> bool:
    try:
        addresses = list(filter(None, map(Tensor.data_ptr, gradients)))
    except RuntimeError:
        addresses = [address for gradient in gradients if (address := real_values(gradient).data_ptr())]
    return len(set(addresses)) < len(addresses)


class ScaledGradients:
    def __init__(self, scale: float, differentiable: bool, master: bool) -> None:
        self.scale = scale
        self._master = master
        self.tensors: list[Tensor] = []
        self._differentiable = differentiable
        self._ids: set[int] = set()
        self._in_place: list[Tensor] = []
        self._set_aside: list[tuple[Tensor, Tensor | None]] = []
        self._existing: list[Tensor] = []  # the gradients that were there before the pass
        self._groups: list[list[Tensor]] = []
        self._fleeting: weakref.WeakValueDictionary[int, Tensor] | None = None

    def add_nested(self, tensors: Iterable[Tensor]) -> None:
        """Like `add`, for an inner pass. A checkpoint's own leaves pass their gradients on and are freed."""
        if self._fleeting is None:
            self._fleeting = weakref.WeakValueDictionary()
        for tensor in tensors:
            if id(tensor) in self._ids or id(tensor) in self._fleeting:
                continue
            if tensor.grad is None and not isinstance(tensor, torch.nn.Parameter):
                self._fleeting[id(tensor)] = tensor
            else:
                self.add([tensor])

    def add(self, tensors: list[Tensor]) -> None:
        """Prepare tensors that are about to receive scaled gradients."""
        existing, ids = [each for each in map(_grad, tensors) if each is not None], set(map(id, tensors))
        is_usual = not (self._ids or self._differentiable) and len(ids) == len(tensors)
        if (
            is_usual
            and set(map(_dtype, tensors)) == {torch.float32}
            and not any(map(_requires_grad, existing))
        ):
            self._ids, self.tensors, self._in_place = ids, list(tensors), list(tensors)
        else:
            existing = self._sort(tensors)
        if existing:
            self._existing, self._groups = existing, _by_kind(existing)
            for group in self._groups:
                _multiply(group, self.scale)

    def _sort(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the gradients that are to be scaled in place."""
        existing = []
        for tensor in tensors:
            if id(tensor) in self._ids:
                continue
            self._ids.add(id(tensor))
            self.tensors.append(tensor)
            gradient = tensor.grad
            if (
                self._differentiable
                or tensor.dtype not in _WIDE
                or (gradient is not None and gradient.requires_grad)
            ):
                # Too narrow to hold a scaled value, or part of a graph that must not change in place.
                self._set_aside.append((tensor, gradient))
                tensor.grad = None
            else:
                self._in_place.append(tensor)
                if gradient is not None:
                    existing.append(gradient)
        return existing

    def unscale(self) -> Tensor | None:
        """Make the gradients true again. Returns a scalar that is 1 if any is not finite."""
        for tensor in list(self._fleeting.values()) if self._fleeting else ():
            self.tensors.append(tensor)
            self._set_aside.append((tensor, None))
        self._regroup()
        flags = [self._unscale_group(group) for group in self._groups]
        for tensor, earlier in self._set_aside:
            if tensor.grad is not None:
                flags.append(not_finite(tensor.grad))
            self._store(tensor, earlier if tensor.grad is None else self._true_sum(tensor.grad, earlier))
        return any_of(flags)

    def _regroup(self) -> None:
        gradients = [each for each in map(_grad, self._in_place) if each is not None]
        existing, self._existing = self._existing, []
        # Autograd adds to a dense gradient in place, so while gradients accumulate the groups still hold.
        is_one_group = len(self._groups) == 1 and self._groups[0] is existing
        if is_one_group and len(existing) == len(gradients) and all(map(is_, gradients, existing)):
            return
        if _shares_memory(gradients):  # autograd may hand views of one buffer to several leaves
            for tensor in self._in_place:
                tensor.grad = None if tensor.grad is None else tensor.grad.clone()
            gradients = [each for each in map(_grad, self._in_place) if each is not None]
        self._groups = _by_kind(gradients)

    def _true_sum(self, scaled: Tensor, earlier: Tensor | None) -> Tensor:
        """This pass's gradient in true units, plus the gradient that the tensor had before the pass."""
        true = widened(scaled)
        is_our_copy = true is not scaled and true.layout is torch.strided and not true.requires_grad
        true = true.div_(self.scale) if is_our_copy else true / self.scale
        if earlier is None:
            return true
        return true.add_(earlier) if is_our_copy and not earlier.requires_grad else earlier + true

    def _store(self, tensor: Tensor, gradient: Tensor | None) -> None:
        is_plain = gradient is not None and gradient.layout is torch.strided and not gradient.requires_grad
        if gradient is None or not (self._master and is_plain and isinstance(tensor, torch.nn.Parameter)):
            tensor.grad = None if gradient is None else gradient.to(tensor.dtype)
            return
        # The master copy needs gradients too small for fp16. Assigning to .grad checks the dtype, and
        # assigning to its .data does not, so a placeholder with no memory of its own goes in first.
        placeholder = gradient.new_zeros((), dtype=tensor.dtype).expand(gradient.shape).detach()
        tensor.grad = placeholder
        placeholder.data = gradient

    def _unscale_group(self, group: list[Tensor]) -> Tensor:
        flag = _multiply(group, 1 / self.scale)
        # The fused kernel checks before it multiplies, and with a scale below 1 the product can overflow.
        if flag is not None and self.scale >= 1:
            return flag
        return torch.stack([not_finite(gradient) for gradient in group]).max()

    def zero(self) -> None:
        for group in self._groups:
            kernels.zero_all_(group)
        for tensor, _ in self._set_aside:
            if tensor.grad is not None:
                self._store(tensor, torch.zeros_like(tensor.grad))

    def can_zero_on_device(self) -> bool:
        return not self._set_aside and len(self._groups) == 1

    def zero_if(self, flag: Tensor) -> None:
        """Zero without reading the flag. On the bits, because 0 times infinity is NaN."""
        (group,) = self._groups
        bits = _BITS[group[0].element_size()]
        kernels.multiply_all_([gradient.view(bits) for gradient in group], (flag == 0).to(bits))

    def drop(self) -> None:
        for tensor in [*self.tensors, *(self._fleeting or {}).values()]:
            tensor.grad = None

    def scaled_peak(self) -> float:
        found = largest(tensor.grad for tensor in self.tensors) * self.scale
        return found if math.isfinite(found) else 0.0
