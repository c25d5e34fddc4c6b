"""Skips the profiler labels of optimizers and DataLoaders while no profiler listens.

torch opens one around every `step`, `zero_grad` and batch, through the dispatcher. On a small model that
wins back much of what amp_nb's own work in a step costs.
"""

from contextlib import ExitStack
from typing import Any

import torch

from amp_nb.compat.compiler import transparent
from amp_nb.compat.kernels import is_profiling
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Part

_SKIPPED = ("Optimizer.", "enumerate(DataLoader)")
_ENTER: Patch["ProfilerLabels"] = Patch(torch.autograd.profiler.record_function, "__enter__")


@_ENTER.stand_in
@transparent
def enter_label(self: Any) -> Any:
    if _ENTER.owner is None or not self.name.startswith(_SKIPPED) or is_profiling():
        return _ENTER.original(self)
    self.run_callbacks_on_exit = False
    return self


class ProfilerLabels(Part):
    def install(self, stack: ExitStack) -> None:
        _ENTER.install(stack, self)
