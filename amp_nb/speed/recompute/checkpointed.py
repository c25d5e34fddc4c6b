"""One call of a block under torch's checkpoint, with a second pass that repeats the first and leaves no trace.

torch's checkpoint alone would update BatchNorm's statistics twice, append to a key-value cache twice, and
draw new numbers from Python's and NumPy's generators.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from amp_nb.compat.autograd import call_keeping_saved
from amp_nb.compat.interrupts import CleanUpStack
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.saved_tensor_hooks import SavedTensorHooks
from amp_nb.state.block_start import BlockStart, kept_as_main_input
from amp_nb.state.containers import floats_in, tensors_in
from amp_nb.state.reachable import CannotRepeat
from amp_nb.state.start import Effects

Function = Callable[[Args, Kwargs], Any]
CORNER = 8  # values along each dimension of a result, which are compared between the passes
TOLERANCE = 0.01  # some GPU kernels add up in another order each time


@dataclass
class Block:
    """What a block's calls have shown."""

    name: str
    effects: dict[bool, Effects] = field(default_factory=dict)  # of its first call, by its training flag
    obstacle: str = ""  # why it is left alone
    was_recomputed: bool = False


def checkpointed(
    run: Context, block: Block, modules: Sequence[nn.Module], function: Function, args: Args, kwargs: Kwargs
) -> Any:
    """`function(args, kwargs)`, which calls `modules`. If it can be repeated, only its inputs are kept."""
    passes, first_input = None, next(tensors_in((args, kwargs)), None)
    if first_input is not None and not block.obstacle:
        try:
            main_input = kept_as_main_input(first_input)  # not our own work: it counts as an activation
            with run.working():
                on_device = torch.empty(0, device=first_input.device)  # whose autocast state torch keeps
                passes = _Passes(run, block, modules, function, (args, kwargs), main_input)
        except CannotRepeat as obstacle:
            block.obstacle = str(obstacle)
    if passes is None:
        return function(args, kwargs)
    # torch otherwise ends the second pass as soon as it has what backward needs, before there is a result.
    with set_checkpoint_early_stop(False) if passes.start.is_complete else nullcontext():
        return checkpoint(passes, on_device, use_reentrant=False, preserve_rng_state=False)


class _Passes:
    """Called once in the forward pass, and again in each backward pass."""

    def __init__(
        self,
        run: Context,
        block: Block,
        modules: Sequence[nn.Module],
        function: Function,
        arguments: Any,
        main_input: Tensor,
    ) -> None:
        self._run, self._block, self._function, self._training = run, block, function, modules[0].training
        self._first_arguments = arguments
        self._first_result: Tensor | None = None
        self.start = BlockStart(
            run.backend, modules, arguments, main_input, block.effects.get(self._training)
        )

    def __call__(self, on_device: Tensor) -> Any:
        return self._again() if self._first_arguments is None else self._first()

    def _first(self) -> Any:
        run, block, start = self._run, self._block, self.start
        arguments, self._first_arguments = self._first_arguments, None
        run.shared(SavedTensorHooks).own += 1
        activations: list[Tensor] = []
        with start.watching():
            output = call_keeping_saved(activations, lambda: self._function(*arguments))
        with run.working():
            block.obstacle = start.obstacle()
            if start.is_complete:
                block.effects[self._training] = start.effects(start.changes(), start.draws())
                self._first_result = _corner_of(output)
            start.let_go_of_graphs()
        if not block.obstacle:
            activations.clear()
            block.was_recomputed = True
        return output

    def _again(self) -> None:
        run, block, start = self._run, self._block, self.start
        if start.obstacle():
            raise RuntimeError(
                f"An input or a weight of {block.name} was changed before the backward pass, so its activations "
                "cannot be recomputed. Change a clone of that tensor, or use --no-recompute --no-heal."
            )
        with CleanUpStack() as stack:
            with run.working():
                stack.callback(run.working()(start.as_things_are_now().restore))
                start.restore()
                arguments = start.arguments()
            with start.watching():
                output = self._function(*arguments)
            with run.working():  # now, since the output may be an argument that is about to be put back
                result = None if self._first_result is None else _corner_of(output)
        with run.working():
            if self._first_result is not None and _differ(self._first_result, result):
                block.obstacle = "its second pass gave another result"
                run.findings.warn(
                    "recompute-differs",
                    f"{block.name} gave another result when it was recomputed, so that step's gradients were "
                    "wrong. It reads something that amp_nb cannot put back, and is no longer recomputed.",
                )


def _corner_of(output: Any) -> Tensor | None:
    first = next(iter(floats_in(output)), None)
    is_plain = first is not None and type(first) is Tensor
    return first.detach()[(slice(CORNER),) * first.dim()].to(torch.float32, copy=True) if is_plain else None  # type: ignore[union-attr]


def _differ(first: Tensor, second: Tensor | None) -> bool:
    return second is None or second.shape != first.shape or (second - first).norm() > TOLERANCE * first.norm()
