"""Runs a model's call again while something watches it. The fp32 check's Passes undo what it changes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Wrapper
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.naming import Line
from amp_nb.diagnose.check.passes import Passes, unseen
from amp_nb.diagnose.check.replay_modes import Function, ReplayMode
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


class _Widening(ReplayMode):
    """Widens the operands that have a 16-bit dtype which this pass does not use, such as stored weights."""

    is_exact = False

    def compute(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.is_exact and not torch.is_autocast_enabled(self.device):
            return call_widened(function, args, kwargs)
        if any(each.dtype in HALVES and each.dtype != self.dtype for each in operands_of(args, kwargs)):
            return call_widened(function, args, kwargs)
        return function(*args, **kwargs)


class Replay:
    def __init__(self, run: Context, call: Call) -> None:
        self.run, self.call = run, call
        with unseen(run):
            self._passes = Passes(run, call.module, call.args, call.kwargs, run.dtype)
        self.module = self._passes.model
        self.gradient_peaks: list[Tensor] = []  # of the weights, in the last pass. The gradients are not kept.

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
                if self._passes.needs_grad or "require grad" not in str(error):
                    raise
            self._passes.needs_grad = True  # the forward itself differentiates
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
        with ExitStack() as stack:
            stack.enter_context(unseen(run))
            _, self.gradient_peaks = stack.enter_context(passes.repeating(with_grad=then is not None))
            if choices:
                stack.enter_context(run.shared(Fp32Modules).trying(choices))
            if around is not None:
                run.around_every_module.add(around)
                stack.callback(run.around_every_module.discard, around)
            mode = passes.mode(_Widening)
            mode.is_exact = dtype not in HALVES
            if mode.is_exact:
                stack.callback(setattr, passes, "inputs", passes.inputs)
                passes.inputs = to_fp32(passes.inputs, (*self.call.args, *self.call.kwargs.values()))
            mode.dtype = dtype if dtype in HALVES else run.dtype if run.dtype in HALVES else torch.bfloat16
            stack.enter_context(watcher or nullcontext())
            output = replayed(passes, mode)
            with autocast_flags(run.plan.device, False):
                return then(output) if then else map_tensors(output, Tensor.detach)


def replayed(passes: Passes, mode: _Widening) -> Any:
    """Its frame marks where a replay begins on the stack."""
    return passes.call(mode, is_low=not mode.is_exact)
