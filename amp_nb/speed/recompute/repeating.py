"""Whether a second pass can repeat the first: the generators that it needs, and a comparison of the two results."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs, StepKind
from amp_nb.state.containers import floats_in, is_readable
from amp_nb.state.random_state import generator_undo
from amp_nb.state.saved_state import SavedState

CORNER = 8  # values along each dimension
TOLERANCE = 0.01  # some GPU kernels add up in another order each time


class OwnGenerators:
    """The generators, other than the global ones, that the run's models can reach."""

    def __init__(self, run: Context) -> None:
        self._run = run
        self._of: weakref.WeakKeyDictionary[nn.Module, list[object]] = weakref.WeakKeyDictionary()
        self._new: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def add(self, model: nn.Module) -> None:
        self._search(model)
        self._new.add(model)
        self._run.events.step.listen(self._search_again)

    def _search_again(self, kind: StepKind, count: int) -> None:
        """A first call may have made one."""
        self._run.events.step.discard(self._search_again)
        while self._new:
            self._search(self._new.pop())

    def _search(self, model: nn.Module) -> None:
        if found := [generator for generator, _ in SavedState([model]).generators]:
            self._of[model] = found

    def for_call(self, args: Args, kwargs: Kwargs) -> list[object]:
        """With those that are among its arguments."""
        given = filter(generator_undo, (*args, *kwargs.values()))
        return [*given, *(each for found in list(self._of.values()) for each in found)]


def corner_of(output: Any) -> Tensor | None:
    """A small copy of a block's first result."""
    first = next(iter(floats_in(output)), None)
    if type(first) is not Tensor or not is_readable(first):
        return None
    return first.detach()[(slice(CORNER),) * first.dim()].to(torch.float32, copy=True)


def warn_if_different(run: Context, block: str, first: Tensor, second: Tensor | None) -> None:
    if second is None or second.shape != first.shape or (second - first).norm() > TOLERANCE * first.norm():
        run.findings.warn(
            "recompute-differs",
            f"{block} gave another result when it was recomputed, so its gradients are wrong. Its forward reads "
            "something that changes from call to call. Use --no-recompute --no-heal, with a smaller batch.",
        )
