"""A dispatch mode that shows each op to a callback, and can leave the mode stack out of order."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from threading import get_ident
from typing import Any

import torch

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.compiler import below_compiled_call, count_dispatch_modes, never_compiled
from amp_nb.compat.features import Feature, moved, private
from amp_nb.compat.interrupts import uninterruptible

_WATCHING = (
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch._C._push_on_torch_dispatch_stack",
    "torch._C._pop_torch_dispatch_stack",
    "torch._C._SetExcludeDispatchKeyGuard",
    "torch._C.DispatchKey.Functionalize",
    "torch._C._RestorePythonTLSSnapshot",
    "torch.ops.aten._efficientzerotensor",
    "torch.ops.aten._trilinear",
    "torch.ops.aten._to_copy",
)
PRIVATE_NAMES = dict.fromkeys((Feature.OP_VIEW, Feature.DIAGNOSIS, Feature.RECOMPUTE), _WATCHING)
TorchDispatchMode: Any = private("torch.utils._python_dispatch.TorchDispatchMode", object)

CAST = private("torch.ops.aten._to_copy.default")
Observer = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]


def _trilinear(first: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    device = first.device.type
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, cache_enabled=False) if enabled else nullcontext():
        return torch.ops.aten._trilinear.default(first, *args, **kwargs)


# A mode switches off what lies above it, which these two need: autocast inside the kernel, and lazy zeros.
_AS_UNWATCHED: dict[int, Any] = {
    id(private("torch.ops.aten._trilinear.default")): _trilinear,
    id(private("torch.ops.aten._efficientzerotensor.default")): torch.zeros,
}


def _makes_xla_tensor(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    from_xla = bool(args) and getattr(args[0], "is_xla", False)
    if op is torch.ops.aten.lift_fresh.default:
        return from_xla
    return not from_xla and "device" in kwargs and getattr(kwargs["device"], "type", None) == "xla"


def can_switch_modes(thread: int) -> bool:
    """The mode stack belongs to one thread. A backward pass and a compiled call restore its keys as they end."""
    return get_ident() == thread and not in_backward() and not below_compiled_call()


class OpWatcher(TorchDispatchMode):
    """Calls `observer(op, args, kwargs, result)` after each op, below autocast and autograd."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer = observer
        self.watching = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise a compiled model runs eagerly

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does the same, without a wrapper around every op

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if sys.modules.get("torch_xla") and _makes_xla_tensor(op, args, kwargs):
            # With this key off, as it is in a mode, torch_xla makes a tensor that loses writes to its views.
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
                result = _AS_UNWATCHED.get(id(op), op)(*args, **kwargs)
        else:
            result = _AS_UNWATCHED.get(id(op), op)(*args, **kwargs)
        if self.watching and hasattr(op, "overloadpacket"):
            self.observer(op, args, kwargs, result)
        return result

    def start(self) -> None:
        if not self.watching:
            self._restack(with_self=True)

    def stop(self) -> None:
        if self.watching:
            self._restack(with_self=False)

    @uninterruptible
    def _restack(self, with_self: bool) -> None:
        self.watching = with_self
        # At the bottom, so that a mode of the user's that is open now still pops itself and not this one.
        modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count_dispatch_modes())]
        for mode in [self] * with_self + [mode for mode in reversed(modes) if mode is not self]:
            torch._C._push_on_torch_dispatch_stack(mode)


class RetryingMode(OpWatcher):
    """Runs an op that raises once more, on converted arguments."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        super().__init__(lambda *_: None)
        self._convert = convert

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        except RuntimeError:
            if op.overloadpacket.__name__.endswith("_"):  # it would write to the copy
                raise
        return op(*self._convert(args), **self._convert(kwargs or {}))


def drop_own_dispatch_modes() -> None:
    """Stop can come just as a watcher was to be stopped."""
    if count_dispatch_modes() and not moved(Feature.DIAGNOSIS):
        modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(count_dispatch_modes())]
        for mode in reversed(modes):
            if not isinstance(mode, OpWatcher):
                torch._C._push_on_torch_dispatch_stack(mode)
