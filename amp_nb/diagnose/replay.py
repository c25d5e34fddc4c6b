"""Runs a model's call again while something watches it. The fp32 check's Passes undo what it changes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.interrupts import CleanUpStack
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context, Proceed, Wrapper
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.naming import Line
from amp_nb.diagnose.check.passes import Passes, unseen
from amp_nb.diagnose.check.replay_modes import AsItRuns, Function, ReplayMode
from amp_nb.precision.fp32_modules import Choices, Fp32Modules
from amp_nb.precision.widening import call_widened, operands_of
from amp_nb.state.containers import HALVES, map_tensors, to_fp32
from amp_nb.state.rollback import CannotRollBack


@dataclass(slots=True)
class Call:
    """One outermost call of a model."""

    module: nn.Module
    args: Args
    kwargs: Kwargs
    line: Line | None = None
    with_grad: bool = True
    nodes: range = range(0)  # the sequence numbers of the autograd nodes that it made


def _has_other_halves(dtype: torch.dtype, args: Args, kwargs: Kwargs) -> bool:
    return any(each.dtype in HALVES and each.dtype != dtype for each in operands_of(args, kwargs))


class _In16Bits(AsItRuns):
    """Under autocast, which may be to another 16-bit dtype than the one that the weights are stored in."""

    def compute(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if _has_other_halves(self.dtype, args, kwargs):
            return call_widened(function, args, kwargs)
        return function(*args, **kwargs)


class _InFp32(ReplayMode):
    """In fp32, except where a wrapper turns autocast on to try one module in 16 bits."""

    def compute(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if not torch.is_autocast_enabled(self.device) or _has_other_halves(self.dtype, args, kwargs):
            return call_widened(function, args, kwargs)
        return function(*args, **kwargs)


class _InMode:
    """A backward pass runs outside the mode, and a checkpoint must recompute exactly as the forward pass did."""

    def __init__(self, mode: ReplayMode) -> None:
        self._mode, self._is_inside = mode, False

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if self._is_inside:
            return proceed(module, args, kwargs)
        try:
            self._is_inside = True
            with self._mode:
                return proceed(module, args, kwargs)
        finally:
            self._is_inside = False


class Replay:
    def __init__(self, run: Context, call: Call) -> None:
        self.run, self.call = run, call
        with unseen(run):
            self._passes = Passes(run, call.module, call.args, call.kwargs, run.dtype)
        self.module = self._passes.model

    def forward(
        self,
        dtype: torch.dtype,
        choices: Choices | None = None,
        around: Wrapper | None = None,
        then: Callable[[Any], Any] | None = None,
        watcher: AbstractContextManager[None] | None = None,
    ) -> Any:
        """The output under autocast to `dtype`, with `choices` in fp32 and `around` on every module call.

        Given `then`, the pass builds a graph, and the result is `then(output)`.
        """
        try:
            try:
                return self._forward(dtype, choices, around, then, watcher)
            except RuntimeError as error:
                if "require grad" not in str(error):
                    raise
            with unseen(self.run):  # the forward itself differentiates, which Passes learns from one pass
                self._passes.forward(self._passes.mode(AsItRuns))
            return self._forward(dtype, choices, around, then, watcher)
        except CannotRollBack:
            raise
        except Exception as error:  # the model is the user's, and its second run must never fail the cell
            first_line = str(error).partition("\n")[0][:120]
            reason = f"running it again raised {type(error).__name__}: {first_line}"
            raise CannotRollBack("memory ran out" if is_out_of_memory(error) else reason) from None

    def _forward(
        self,
        dtype: torch.dtype,
        choices: Choices | None,
        around: Wrapper | None,
        then: Callable[[Any], Any] | None,
        watcher: AbstractContextManager[None] | None,
    ) -> Any:
        run, passes = self.run, self._passes
        with CleanUpStack() as stack:
            stack.enter_context(unseen(run))
            stack.enter_context(passes.repeating(with_grad=then is not None))
            if choices:
                stack.enter_context(run.shared(Fp32Modules).trying(choices))
            if around is not None:
                run.around_every_module.add(around)
                stack.callback(run.around_every_module.discard, around)
            mode = passes.mode(_In16Bits) if dtype in HALVES else passes.mode(_InFp32)
            mode.dtype = next(each for each in (dtype, run.dtype, torch.bfloat16) if each in HALVES)
            stack.callback(setattr, passes, "inputs", passes.inputs)
            if dtype not in HALVES:
                passes.inputs = to_fp32(passes.inputs, (*self.call.args, *self.call.kwargs.values()))
            stack.enter_context(watcher or nullcontext())
            output = replayed(passes, mode)
            if then is None:
                return map_tensors(output, Tensor.detach)
            again = _InMode(mode)
            run.around_every_module.add(again)
            stack.callback(run.around_every_module.discard, again)
            return then(output)


def replayed(passes: Passes, mode: ReplayMode) -> Any:
    """Its frame marks where a replay begins on the stack."""
    return passes.call(mode)
