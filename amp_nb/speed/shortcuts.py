"""Short ways through things that torch does in every step. Each gives exactly torch's result.

On a small model they win back much of what amp_nb's own work in a step costs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from amp_nb.compat.compiler import inside_compiled_call, never_compiled, transparent
from amp_nb.compat.features import Feature
from amp_nb.compat.kernels import is_profiling
from amp_nb.compat.patches import Patch
from amp_nb.compat.plain_backward import is_plain_loss, start_backward
from amp_nb.core.context import Part

_IDLE_LABELS = ("Optimizer.", "enumerate(DataLoader)")
_LABEL: Patch["Shortcuts"] = Patch(torch.autograd.profiler.record_function, "__enter__")
_ZERO_GRAD: Patch["Shortcuts"] = Patch(Optimizer, "zero_grad")
_BACKWARD: Patch["Shortcuts"] = Patch(Tensor, "backward")
_HAND_TO_MODE: Patch["Shortcuts"] = Patch(torch.nn.functional, "handle_torch_function")
# Another library's replacement has to be called.
_TORCHS_ZERO_GRAD, _TORCHS_BACKWARD = (
    patch.original if patch.original.__module__.startswith("torch.") else None
    for patch in (_ZERO_GRAD, _BACKWARD)
)


@_LABEL.stand_in
@transparent
def enter_label(self: Any, *args: Any, **kwargs: Any) -> Any:
    """torch opens a profiler label through the dispatcher even while no profiler listens."""
    if _LABEL.owner is None or not self.name.startswith(_IDLE_LABELS) or is_profiling():
        return _LABEL.original(self, *args, **kwargs)
    self.run_callbacks_on_exit = False
    return self


@_ZERO_GRAD.stand_in
@never_compiled
def zero_grad(self: Optimizer, *args: Any, **kwargs: Any) -> None:
    """The run's TorchFunctionMode would be called twice for each weight, so it is taken off meanwhile."""
    __tracebackhide__ = True
    part = _ZERO_GRAD.owner
    if part is None:
        return _ZERO_GRAD.original(self, *args, **kwargs)
    mode = part.run.cell_mode
    suspended = False
    try:
        suspended = mode is not None and mode.suspend()
        is_usual = not args and (not kwargs or kwargs == {"set_to_none": True})
        if not is_usual or _ZERO_GRAD.original is not _TORCHS_ZERO_GRAD or is_profiling():
            return _ZERO_GRAD.original(self, *args, **kwargs)
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None
    finally:
        if suspended and mode is not None:
            mode.resume()


@_BACKWARD.stand_in
@transparent
def backward(self: Tensor, *args: Any, **kwargs: Any) -> None:
    """The run's TorchFunctionMode has nothing to decide here, and one plain scalar needs none of torch's checks."""
    __tracebackhide__ = True
    if is_dynamo_compiling() or (part := _BACKWARD.owner) is None or inside_compiled_call():
        return _BACKWARD.original(self, *args, **kwargs)
    mode = part.run.cell_mode
    suspended = False
    try:
        suspended = mode is not None and mode.suspend()
        if args or kwargs or _BACKWARD.original is not _TORCHS_BACKWARD or not is_plain_loss(self):
            return _BACKWARD.original(self, *args, **kwargs)
        return start_backward(self)
    finally:
        if suspended and mode is not None:
            mode.resume()


@_HAND_TO_MODE.stand_in
@transparent
def hand_to_mode(function: Callable[..., Any], operands: Any, /, *args: Any, **kwargs: Any) -> Any:
    """How a function such as `F.cross_entropy` reaches the run's mode, which needs no list of tensor subclasses."""
    __tracebackhide__ = True
    if is_dynamo_compiling() or (part := _HAND_TO_MODE.owner) is None or inside_compiled_call():
        return _HAND_TO_MODE.original(function, operands, *args, **kwargs)
    mode = part.run.cell_mode
    suspended = False
    try:
        suspended = mode is not None and mode.suspend()
        if mode is None or not suspended:
            return _HAND_TO_MODE.original(function, operands, *args, **kwargs)
        return mode.__torch_function__(function, (), args, kwargs)
    finally:
        if suspended and mode is not None:
            mode.resume()


class Shortcuts(Part):
    needs = (Feature.SHORTCUTS,)
    patches = (_LABEL, _ZERO_GRAD, _BACKWARD, _HAND_TO_MODE)
