"""Places outside the rule's reach where fp32 code raises once a model computes in 16 bits."""

from functools import partial
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.autograd import RUN_BACKWARD, BackwardCall, Engine, under_torch_func, walk
from amp_nb.compat.compiler import is_tracing, transparent
from amp_nb.compat.function_modes import TopMode
from amp_nb.compat.kernels import BINARY_CROSS_ENTROPY
from amp_nb.compat.modes import RetryingMode
from amp_nb.compat.patches import instead_of
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args
from amp_nb.precision.rule.frames import Function
from amp_nb.precision.rule.ops import call_or_retry_in_fp32
from amp_nb.precision.rule.table import Kind, op_of
from amp_nb.precision.scaling.functions import is_users_function
from amp_nb.state.containers import to_fp32


class _InBackward(TopMode):
    """A custom Function's backward may multiply a 16-bit gradient by the fp32 weight that it saved."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    @transparent
    def __torch_function__(self, function: Function, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or type(function) is MethodWrapperType:
            return function(*args, **(kwargs or {}))
        if (op := op_of(function)).kind in (Kind.IGNORED, Kind.VIEW):
            return function(*args, **(kwargs or {}))
        return call_or_retry_in_fp32(self._device, op, function, args, kwargs or {})


class MixedDtypes(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._is_alert = True  # a graph is searched for the user's Functions after each new kind of call
        self._mode: _InBackward | None = None
        run.events.mode.listen(lambda module: setattr(self, "_is_alert", True))

    @instead_of(*BINARY_CROSS_ENTROPY)
    def _binary_cross_entropy(
        self, loss: Function, probabilities: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """CUDA's autocast refuses this loss, and its kernel ends the process at a NaN."""
        if probabilities.device.type != self.run.plan.device:
            return loss(probabilities, *args, **kwargs)
        probabilities, args = to_fp32((probabilities, args))
        with autocast_flags(self.run.plan.device, False):
            if self.run.dtype is not torch.float16 or is_tracing():
                return loss(probabilities, *args, **kwargs)
            # The loss is then NaN, and the step is skipped as after any overflow.
            return loss(probabilities.nan_to_num(0.5), *args, **kwargs) + 0 * probabilities.sum()

    @instead_of(*RUN_BACKWARD)
    def _backward(self, engine: Engine, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_alert or under_torch_func()) or is_tracing():
            return engine(*args, **kwargs)
        call, device = BackwardCall.from_engine_arguments(*args, **kwargs), self.run.plan.device
        if under_torch_func() and device == "cpu":
            # vmap's rule for a norm passes a 16-bit input and fp32 statistics to a kernel that refuses them.
            with RetryingMode(to_fp32):
                return call.run(engine)
        if self._mode is None and not under_torch_func():
            self._is_alert = any(map(is_users_function, walk(call.roots()).functions))
            self._mode = _InBackward(device) if self._is_alert else None
        return call.run(engine) if self._mode is None else self._mode.call(True, partial(call.run, engine))
