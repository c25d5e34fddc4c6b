"""Remembers the model calls that lead to the next backward pass, and watches the outputs of evaluation.

The listeners run in every step, so they do as little as they can.
"""

import math
import sys
import weakref
from collections import deque
from functools import partial
from types import CodeType

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import next_node_number, under_torch_func
from amp_nb.core import naming
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.late_reads import LateReads
from amp_nb.diagnose.diagnosis import explain_forward
from amp_nb.diagnose.explanations import Explanations, word
from amp_nb.diagnose.held_inputs import ALWAYS_KEPT_BYTES, HeldInputs, InputsFreed
from amp_nb.diagnose.replay import Call
from amp_nb.diagnose.trace import highest
from amp_nb.state.containers import floats_in, is_readable
from amp_nb.state.models import Model
from amp_nb.state.sources import PACKAGE

MAX_CALLS = 4
KEPT_SHARE_OF_WEIGHTS = 1 / 64  # an input that is small beside the model's weights is kept alive too

Caller = tuple[CodeType, int]  # the code that called the model, and the place in it
# The model, its inputs, its caller, and the numbers of its first autograd node and of the one after its last.
Remembered = tuple[weakref.ref[nn.Module], HeldInputs, Caller, int, int | None]


def _as_call(remembered: Remembered) -> Call:
    model, inputs, (code, offset), first_node, last_node = remembered
    if (module := model()) is None:
        raise InputsFreed
    args, kwargs = inputs.get()
    row = next((row for start, end, row in code.co_lines() if start <= offset < end), None)
    # A framework may have made the call, and then the user's line is the one that is running now.
    line = (
        (code.co_filename, row) if row and naming.has_users_lines(code.co_filename) else naming.users_line()
    )
    return Call(module, args, kwargs, line, last_node is not None, range(first_node, last_node or 0))


class Batches:
    def __init__(self, run: Context, explanations: Explanations) -> None:
        self._run, self._explanations = run, explanations
        self.recent: deque[Remembered] = deque(maxlen=MAX_CALLS)
        self.is_spent = False  # a backward pass has used the recent calls, so the next call replaces them
        self.number = 0  # of the batch that the recent calls belong to
        self._max_bytes = math.inf if run.debug else ALWAYS_KEPT_BYTES
        self._started: tuple[nn.Module, Args, Kwargs, Caller, int] | None = None
        self._caller_depth = 0
        self._watches_outputs = run.plan.autocast
        self._is_synchronous = not run.backend.asynchronous
        self._sampled_models: set[int] = set()
        self._is_due = True
        self._reads = LateReads(run)

    def listen(self) -> None:
        events = self._run.events
        events.model.listen(self._new_model)
        events.forward.listen(self._forward)
        events.forward_done.listen(self._forward_done, Phase.DIAGNOSE)
        events.tick.listen(self._tick)

    def calls(self) -> list[Call]:
        return [_as_call(each) for each in list(self.recent)]

    def watch_outputs_again(self) -> None:
        self._watches_outputs = self._run.plan.autocast
        self._reads.clear()

    def release(self) -> None:
        self.recent.clear()
        self._reads.clear()
        self._started = None

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights:
            weights = (each for each in module.parameters() if not nn.parameter.is_lazy(each))
            size = sum(each.numel() * each.element_size() for each in weights)
            self._max_bytes = max(self._max_bytes, size * KEPT_SHARE_OF_WEIGHTS)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if self.is_spent:
            self.is_spent = False
            self.number += 1
            self.recent.clear()
        if not self._caller_depth:
            ours = (frame.f_code.co_filename.startswith(PACKAGE) for frame in list(naming.frames()))
            self._caller_depth = list(ours).index(False)
        caller = sys._getframe(self._caller_depth)
        self._started = module, args, kwargs, (caller.f_code, caller.f_lasti), next_node_number()

    def _forward_done(self, module: nn.Module, output: object) -> None:
        started, self._started = self._started, None
        if started is None or started[0] is not module or under_torch_func():
            return
        _, args, kwargs, caller, first_node = started
        if torch.is_grad_enabled():
            inputs = HeldInputs(args, kwargs, self._max_bytes)
            self.recent.append((weakref.ref(module), inputs, caller, first_node, next_node_number()))
            if module.training:
                return
        if self._watches_outputs and not self._run.own_work:
            self._check_output(module, args, kwargs, caller, output)

    def _check_output(
        self, module: nn.Module, args: Args, kwargs: Kwargs, caller: Caller, output: object
    ) -> None:
        """Evaluation has no loss to watch. The highest value shows NaN and inf, and ignores a mask's -inf."""
        run = self._run
        is_new = id(module) not in self._sampled_models and len(self._sampled_models) < MAX_CALLS
        if not (self._is_synchronous or self._is_due or is_new or run.debug):
            return
        values = output if type(output) is Tensor else next(iter(floats_in(output)), None)
        if type(values) is not Tensor or not is_readable(values) or run.backend.busy_capturing():
            return
        try:
            run.own_work = True
            peak = highest(values.detach() if values.requires_grad else values)
            if self._is_synchronous and peak.item() < math.inf:
                return
            remembered = weakref.ref(module), HeldInputs(args, kwargs, self._max_bytes), caller, 0, None
            self._reads.start([peak], partial(self._judge, remembered))
            self._is_due = False
            if is_new:
                self._sampled_models.add(id(module))
            self._reads.collect(wait=is_new or run.debug)
        finally:
            run.own_work = False

    def _tick(self) -> None:
        self._reads.collect()
        self._is_due = not self._reads

    def _judge(self, remembered: Remembered, values: list[float]) -> None:
        run, module = self._run, remembered[0]()
        if values[0] < math.inf or module is None or not self._watches_outputs:
            return
        self._watches_outputs = False
        if not self._explanations.training_failed:
            headline = f"The output of {naming.Names(run, module).label(module)} holds {word(values[0])}."
            self._explanations.explain(
                "output", run.steps, headline, lambda: explain_forward(run, _as_call(remembered))
            )
