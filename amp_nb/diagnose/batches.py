"""Remembers the model calls of the current step, and watches the outputs of evaluation.

The listeners run in every step, so they do as little as they can.
"""

import math
import sys
from collections import deque
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.backends.base import Reading
from amp_nb.compat.autograd import next_node_number, under_torch_func
from amp_nb.core import naming
from amp_nb.core.context import Context
from amp_nb.core.events import Phase
from amp_nb.diagnose.diagnosis import explain_forward
from amp_nb.diagnose.explanations import Explanations, word
from amp_nb.diagnose.replay import Call
from amp_nb.diagnose.trace import largest
from amp_nb.state.containers import floats_in, is_readable
from amp_nb.state.sources import PACKAGE

MAX_CALLS = 4
# The module, its args and kwargs, the caller's code and place in it, and the next autograd node's number.
Started = tuple[nn.Module, tuple[Any, ...], dict[str, Any], CodeType, int, int]


def _as_call(started: Started, last_node: int | None) -> Call:
    module, args, kwargs, code, offset, first_node = started
    row = next((row for start, end, row in code.co_lines() if start <= offset < end), None)
    # A framework may have made the call, and then the user's line is the one that is running now.
    line = (
        (code.co_filename, row) if row and naming.has_users_lines(code.co_filename) else naming.users_line()
    )
    return Call(module, args, kwargs, line, last_node is not None, range(first_node, last_node or 0))


class Batches:
    def __init__(self, run: Context, explanations: Explanations) -> None:
        self._run, self._explanations = run, explanations
        self.recent: deque[tuple[Started, int]] = deque(maxlen=MAX_CALLS)
        self._started: Started | None = None
        self._caller_depth = 0
        self._watches_outputs = run.plan.autocast
        self._is_synchronous = not run.backend.asynchronous
        self._sampled_models: set[int] = set()
        self._is_due = True
        self._unread: tuple[Reading, Started] | None = None

    def listen(self) -> None:
        events = self._run.events
        events.forward.listen(self._forward)
        events.forward_done.listen(self._forward_done, Phase.DIAGNOSE)
        events.tick.listen(self._tick)

    def calls(self) -> list[Call]:
        return [_as_call(*each) for each in list(self.recent)]

    def release(self) -> None:
        self.recent.clear()
        self._started = self._unread = None

    def _forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._caller_depth:
            ours = (frame.f_code.co_filename.startswith(PACKAGE) for frame in list(naming.frames()))
            self._caller_depth = list(ours).index(False)
        caller = sys._getframe(self._caller_depth)
        self._started = module, args, kwargs, caller.f_code, caller.f_lasti, next_node_number()

    def _forward_done(self, module: nn.Module, output: Any) -> None:
        started, self._started = self._started, None
        if started is None or started[0] is not module or under_torch_func():
            return
        if torch.is_grad_enabled():
            self.recent.append((started, next_node_number()))
            if module.training:
                return
        if self._watches_outputs and not self._run.own_work:
            self._check_output(started, output)

    def _check_output(self, started: Started, output: Any) -> None:
        """Evaluation has no loss to watch. The largest value shows NaN and inf, and passes over a mask."""
        run, key = self._run, id(started[0])
        is_new = key not in self._sampled_models and len(self._sampled_models) < MAX_CALLS
        if not (self._is_synchronous or self._is_due or is_new or run.debug):
            return
        values = output if type(output) is Tensor else next(iter(floats_in(output)), None)
        if type(values) is not Tensor or not is_readable(values) or run.backend.busy_capturing():
            return
        try:
            run.own_work = True
            peak = largest(values.detach() if values.requires_grad else values)
            if self._is_synchronous:
                self._judge(peak.item(), started)
                return
            self._unread, self._is_due = (run.backend.read([peak]), started), False
            if is_new:
                self._sampled_models.add(key)
            self._read(wait=is_new or run.debug)
        finally:
            run.own_work = False

    def _tick(self) -> None:
        self._read(wait=False)
        self._is_due = self._unread is None

    def _read(self, wait: bool) -> None:
        if self._unread and (values := self._unread[0](wait)) is not None:
            started, self._unread = self._unread[1], None
            self._judge(values[0], started)

    def _judge(self, peak: float, started: Started) -> None:
        if peak < math.inf:
            return
        self._watches_outputs = False
        if not self._explanations.training_failed:
            run, call = self._run, _as_call(started, None)
            headline = (
                f"The output of {naming.Names(run, call.module).label(call.module)} holds {word(peak)}."
            )
            self._explanations.explain("output", run.steps, headline, lambda: explain_forward(run, call))
