"""Notices saved-tensor hooks, such as a checkpoint's. With those, reading a graph or running it twice has effects."""

import torch

from amp_nb.compat.compiler import is_tracing
from amp_nb.compat.patches import before
from amp_nb.core.context import Part


class SavedTensorHooks(Part):
    """Get it with `run.shared`."""

    entered = 0
    own = 0  # those of amp_nb's own checkpoints, whose backward pass may be repeated

    @property
    def has_the_cells(self) -> bool:
        return self.entered > self.own

    @before(torch.autograd.graph.saved_tensors_hooks, "__enter__")
    def _count(self, hooks: object) -> None:
        self.entered += not (self.run.own_work or is_tracing())
