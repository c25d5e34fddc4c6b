"""Short ways through three things that torch does in every step. Each gives exactly torch's result.

On a small model they win back much of what amp_nb's own work in a step costs.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from amp_nb.compat.compiler import never_compiled, transparent
from amp_nb.compat.features import Feature
from amp_nb.compat.kernels import is_profiling
from amp_nb.compat.patches import Patch
from amp_nb.compat.seeds import MAKE_SEEDS
from amp_nb.core.context import Part

_IDLE_LABELS = ("Optimizer.", "enumerate(DataLoader)")
_LABEL: Patch["Shortcuts"] = Patch(torch.autograd.profiler.record_function, "__enter__")
_ZERO_GRAD: Patch["Shortcuts"] = Patch(Optimizer, "zero_grad")
_SEEDS: Patch["Shortcuts"] = Patch(*MAKE_SEEDS)
_TORCHS_ZERO_GRAD = _ZERO_GRAD.original if _ZERO_GRAD.original.__module__.startswith("torch.") else None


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


@_SEEDS.stand_in
@transparent
def make_seeds(outputs: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass of one plain scalar starts from 1, and needs none of torch's checks of shapes."""
    __tracebackhide__ = True
    if not is_dynamo_compiling() and _SEEDS.owner is not None and len(outputs) == 1 == len(given):
        loss = outputs[0]
        is_scalar = given[0] is None and type(loss) is Tensor and loss.dim() == 0
        if is_scalar and loss.requires_grad and loss.is_floating_point():
            return (torch.ones_like(loss),)
    return _SEEDS.original(outputs, given, *args, **kwargs)


class Shortcuts(Part):
    needs = (Feature.SHORTCUTS,)

    def install(self, stack: ExitStack) -> None:
        for patch in (_LABEL, _ZERO_GRAD, _SEEDS):
            patch.install(stack, self)
