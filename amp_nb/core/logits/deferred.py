"""`logits.float()`, put off until someone reads the result. A cross-entropy does not need to.

The result holds the 16-bit values, and says that it is fp32. At the first op that is not listed here, it becomes
a plain fp32 tensor, in the same object and together with its views. So no other op ever runs on the subclass, and
C++ code that goes past `__torch_function__` still finds the right values.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from amp_nb.compat.interrupts import uninterruptible
from amp_nb.compat.tensors import BASE_GETTER, base_of, version
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.logits.chunked import RowLosses, chunked_cross_entropy
from amp_nb.core.logits.loans import borrow, is_borrowed, is_large
from amp_nb.state.containers import tensors_in

Function = Callable[..., Any]
_PROPERTIES = (
    "shape",
    "ndim",
    "device",
    "is_cpu",
    "is_cuda",
    "is_meta",
    "is_nested",
    "layout",
    "requires_grad",
)
_QUERIES = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {BASE_GETTER}
_QUERIES |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
_ANSWERS: dict[Any, Any] = {Tensor.dtype.__get__: torch.float32, Tensor.element_size: 4}  # type: ignore[attr-defined]
_REARRANGEMENTS = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, Tensor.__getitem__}
_REARRANGEMENTS |= {Tensor.transpose, Tensor.permute}
# The classes of modules whose logits have been passed to torch.compile, which would compile again for each.
_FEED_THE_COMPILER: "weakref.WeakSet[type]" = weakref.WeakSet()


@dataclass
class _Deferral:
    twin: Tensor  # the same values as a plain 16-bit tensor, from which a loss is computed
    version: int  # the twin's, at the time
    maker: type  # the class of the module that computed them
    base: "DeferredFloat | None" = None
    views: "list[weakref.ref[DeferredFloat]]" = field(default_factory=list)

    def values(self) -> Tensor:
        if version(self.twin) != self.version:
            raise RuntimeError(
                "These logits were changed in place, through a hook or an attribute, before their fp32 copy was "
                "made. Change a clone of them instead, or use --no-heal."
            )
        return self.twin


class DeferredFloat(Tensor):
    deferral: _Deferral

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ANSWERS:
            return _ANSWERS[function]
        if function in _QUERIES:
            return _natively(function, *args, **kwargs)
        if args and type(args[0]) is cls and (result := _unwidened(function, args, kwargs)) is not None:
            return result
        for tensor in tensors_in((args, kwargs)):
            _widen(tensor)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """torch.compile looks for its own marks on an input before it looks at the class."""
        if name.startswith("_dynamo"):
            _FEED_THE_COMPILER.add(self.deferral.maker)
            _widen(self)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")


class _Float(torch.autograd.Function):
    """The place of `source.float()` in the graph, with no values yet."""

    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return source.new_empty_strided(source.shape, (0,) * source.dim(), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient


class _Twin(torch.autograd.Function):
    """Its gradient skips the fp32 tensor, unless that has been read and so may have hooks."""

    @staticmethod
    def forward(ctx: Any, wide: Tensor, source: Tensor) -> Tensor:
        ctx.was_read = False
        return source.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (gradient, None) if ctx.was_read else (None, gradient)


REPEATABLE_FUNCTIONS = (RowLosses, _Float, _Twin)


def can_defer(logits: Tensor, maker: type) -> bool:
    """Not the result of compiled code, whose memory a CUDA graph may overwrite unseen."""
    if (
        not is_large(logits)
        or not logits.is_contiguous()
        or logits.is_inference()
        or maker in _FEED_THE_COMPILER
    ):
        return False
    base = base_of(logits)
    return not isinstance((logits if base is None else base).grad_fn, BackwardCFunction)


def deferred_float(source: Tensor, maker: type) -> Tensor:
    wide = _Float.apply(source)
    twin = _Twin.apply(wide, source)
    wide.data = source
    wide.__class__, wide.deferral = DeferredFloat, _Deferral(twin, version(twin), maker)
    borrow(source, partial(_widen_if_alive, weakref.ref(wide)))
    return wide


def returned_in_fp32(run: Context, model: nn.Module, output: Tensor) -> Tensor:
    """A model's 16-bit output. Its widening is put off if a loss has been computed from it, or may yet be."""
    may_defer = run.plan.request.heal and can_defer(output, type(model))
    if not (may_defer and (output.requires_grad or is_borrowed(output))):
        return output.float()
    is_from_a_layer = output.shape[-1] in run.models.recalled(model, _rows_of_weights)  # unlike a waveform
    return deferred_float(output, type(model)) if is_from_a_layer else output.float()


def _rows_of_weights(model: nn.Module) -> set[int]:
    return {len(x) for x in model.parameters() if not nn.parameter.is_lazy(x) and x.dim() == 2}


def as_computed(tensor: Tensor) -> Tensor:
    """Detached, for amp_nb's own look at an output, which should not cause the copy."""
    return (tensor.deferral.twin if isinstance(tensor, DeferredFloat) else tensor).detach()


def _natively(function: Function, *args: Any, **kwargs: Any) -> Any:
    return Tensor.__torch_function__(function, (), args, kwargs)


def _unwidened(function: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """The result of an op that can do without the fp32 copy."""
    tensor, *others = args
    if function is Tensor.float or function is Tensor.to:
        probe = torch.empty(0, dtype=torch.float32, device=tensor.device)
        return (
            tensor if "memory_format" not in kwargs and function(probe, *others, **kwargs) is probe else None
        )
    if function is torch.nn.functional.cross_entropy:
        return chunked_cross_entropy(tensor.deferral.values(), *others, **kwargs)
    # A view that was made without gradients raises errors once its base has changed.
    keeps_history = torch.is_grad_enabled() or not tensor.requires_grad
    if function in _REARRANGEMENTS and keeps_history and _only_rearranges((*others, *kwargs.values())):
        return _rearranged(tensor, lambda each: _natively(function, each, *others, **kwargs))
    return None


def _only_rearranges(argument: Any) -> bool:
    """Indices may repeat, and their gradients would be added up in 16 bits."""
    if isinstance(argument, tuple):
        return all(map(_only_rearranges, argument))
    is_mask = type(argument) is Tensor and argument.dtype is torch.bool
    return is_mask or type(argument) in (int, slice) or argument is None or argument is Ellipsis


def _rearranged(tensor: DeferredFloat, rearrange: Function) -> Tensor:
    deferral = tensor.deferral
    twin = rearrange(deferral.values())
    if twin is deferral.twin:
        return tensor
    if twin.untyped_storage() is not deferral.twin.untyped_storage():
        return deferred_float(twin, deferral.maker) if can_defer(twin, deferral.maker) else twin.float()
    view, base = rearrange(tensor), tensor if deferral.base is None else deferral.base
    view.__class__, view.deferral = DeferredFloat, _Deferral(twin, deferral.version, deferral.maker, base)
    base.deferral.views.append(weakref.ref(view))
    return view


def _widen_if_alive(reference: "weakref.ref[Tensor]") -> None:
    if (tensor := reference()) is not None:
        _widen(tensor)


@uninterruptible
def _widen(tensor: Tensor) -> None:
    if not isinstance(tensor, DeferredFloat):
        return
    base = tensor if tensor.deferral.base is None else tensor.deferral.base
    source, views = base.deferral.values(), [reference() for reference in base.deferral.views]
    with torch.inference_mode(False):
        wide = source.detach().float()
        for each in (base, *(view for view in views if view is not None)):
            twin = vars(each).pop("deferral").twin
            each.__class__ = Tensor  # type: ignore[assignment]
            each.data = wide.as_strided(
                twin.shape, twin.stride(), twin.storage_offset() - source.storage_offset()
            )
        torch.autograd.graph.increment_version(base)  # autograd then gives the views new histories, in fp32
    if source.grad_fn is not None:
        source.grad_fn.was_read = True  # type: ignore[attr-defined]
