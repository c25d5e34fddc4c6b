"""Places outside the rule's reach where fp32 code raises once a model computes in 16 bits."""

from functools import partial
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.autograd import RUN_BACKWARD, BackwardCall, function_class, under_torch_func, walk
from amp_nb.compat.compiler import is_tracing, never_compiled, transparent
from amp_nb.compat.function_modes import TopMode
from amp_nb.compat.kernels import BINARY_CROSS_ENTROPY
from amp_nb.compat.modes import RetryingMode
from amp_nb.compat.patches import Patch
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args
from amp_nb.precision.rule.branches import users_code
from amp_nb.precision.rule.frames import Function
from amp_nb.precision.rule.ops import call_or_retry_in_fp32
from amp_nb.precision.rule.table import Kind, op_of
from amp_nb.state.containers import to_fp32

_LOSS: Patch["MixedDtypes"] = Patch(*BINARY_CROSS_ENTROPY)
_ENGINE: Patch["MixedDtypes"] = Patch(*RUN_BACKWARD)


@_LOSS.stand_in
@never_compiled
def binary_cross_entropy(probabilities: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's autocast refuses this loss, and its kernel ends the process at a NaN."""
    __tracebackhide__ = True
    if (part := _LOSS.owner) is None or probabilities.device.type != part.run.plan.device:
        return _LOSS.original(probabilities, *args, **kwargs)
    probabilities, args = to_fp32((probabilities, args))
    with autocast_flags(part.run.plan.device, False):
        if part.run.dtype is not torch.float16 or is_tracing():
            return _LOSS.original(probabilities, *args, **kwargs)
        # The loss is then NaN, and the step is skipped as after any overflow.
        return _LOSS.original(probabilities.nan_to_num(0.5), *args, **kwargs) + 0 * probabilities.sum()


class _InBackward(TopMode):
    """A custom Function's backward may multiply a 16-bit gradient by the fp32 weight that it saved."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    @transparent
    def __torch_function__(self, function: Function, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_dynamo_compiling() or type(function) is MethodWrapperType:
            return function(*args, **(kwargs or {}))
        if (op := op_of(function)).kind in (Kind.IGNORED, Kind.VIEW):
            return function(*args, **(kwargs or {}))
        return call_or_retry_in_fp32(self._device, op, function, args, kwargs or {})


@_ENGINE.stand_in
@never_compiled
def run_backward(*args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    part = _ENGINE.owner
    if part is None or not (part.is_alert or under_torch_func()) or is_tracing():
        return _ENGINE.original(*args, **kwargs)
    return part.backward(BackwardCall.from_engine_arguments(*args, **kwargs))


class MixedDtypes(Part):
    patches = (_LOSS, _ENGINE)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.is_alert = True  # a graph is searched for the user's Functions after each new kind of call
        self._mode: _InBackward | None = None
        run.events.mode.listen(lambda module: setattr(self, "is_alert", True))

    def backward(self, call: BackwardCall) -> Any:
        __tracebackhide__ = True
        device = self.run.plan.device
        if under_torch_func() and device == "cpu":
            # vmap's rule for a norm passes a 16-bit input and fp32 statistics to a kernel that refuses them.
            with RetryingMode(to_fp32):
                return call.run(_ENGINE.original)
        if self._mode is None and not under_torch_func():
            self.is_alert = any(users_code(function_class(x).backward) for x in walk(call.roots()).functions)
            self._mode = _InBackward(device) if self.is_alert else None
        run_pass = partial(call.run, _ENGINE.original)
        return run_pass() if self._mode is None else self._mode.call(True, run_pass)
