"""Chooses the step whose ops the report shows. Watching ops slows a step, so such a step is not timed.

The sample is the loop's second step, which is its first whole one. Until that has ended it is the first step,
and before any model is called it is the start of the cell. A loop counts as one of forward passes until it shows a
backward pass, and then an optimizer. Each time its steps are numbered afresh, and so the watching starts again.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.compiler import MODES_RECOMPILE, graphs_compiled, is_compiled
from amp_nb.compat.features import Feature
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Event, Kwargs, Phase, StepKind
from amp_nb.core.module_calls import PAUSED, THREAD
from amp_nb.monitors.memory.saved import bytes_saved_for
from amp_nb.monitors.op_log import OpLog, OpSample
from amp_nb.monitors.op_watch import OpWatch

MAX_OPS_BEFORE_A_LOOP = 3000
MAX_OPS = 60_000


class Ops(Part):
    needs = (Feature.OP_VIEW,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._watch = OpWatch(self._observe, run.cell.filename)
        self._log = OpLog(run.plan.autocast, run.cell.filename, run.observed)
        self._sample: OpSample | None = None
        self._ops_left = MAX_OPS_BEFORE_A_LOOP  # 0 while nothing is logged
        self._step_start = 0  # where the second step begins in the log
        self._in_loop = False
        self._is_aside = False  # in an optimizer's step, or in a call that would be compiled again if watched
        self._is_finished = False
        self._graphs = graphs_compiled()
        events = run.events
        self._listeners: list[tuple[Event[...], Callable[..., None]]] = [
            (events.forward, self._forward),
            (events.forward_done, self._come_back),
            (events.backward, self._backward),
            (events.update, self._step_aside),
            (events.update_done, self._come_back),
            (events.fetch, lambda: self._watch.want(False)),
            (events.fetch_done, self._follow),
            (events.step, self._step),
        ]
        for event, listener in self._listeners:
            event.listen(listener, Phase.SAMPLE)

    def install(self, stack: ExitStack) -> None:
        if not self._is_finished:
            self._watch.install(stack)
            self._follow()

    def _follow(self) -> None:
        """Watch if, and only if, ops are to be logged now."""
        if not self._watch.is_on:
            self._graphs = graphs_compiled()
        self._watch.want(self._ops_left > 0 and not self._is_aside and THREAD.where != PAUSED)
        if not self._ops_left:
            self._watch.leave_later()

    def _step_aside(self, *_: object) -> None:
        self._is_aside = True
        self._follow()

    def _come_back(self, *_: object) -> None:
        if self._is_aside:
            self._is_aside = False
            self._follow()

    def _observe(self, op: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        run = self.run
        run.untimed = True
        if not self._ops_left or run.own_work or self._is_aside or THREAD.where == PAUSED:
            return
        try:
            self._log.add(op, args, kwargs, result)
            for listener in run.events.op.listeners:
                listener(op, args, kwargs, result)
        except Exception:  # the op itself succeeded, and looking at it must not fail the cell
            run.details["ops_incomplete"] = True
        self._ops_left -= 1
        if MODES_RECOMPILE and graphs_compiled() != self._graphs:
            self._is_finished, self._ops_left = True, 0
        if not self._ops_left:
            if self._sample is None:  # a part of a step is better than nothing
                self._keep()
            self._watch.leave_later()

    def _start_log(self) -> None:
        self._log.clear()
        self._ops_left = 0 if self._is_finished else MAX_OPS

    def _keep(self, start: int = 0) -> None:
        self._sample = self._log.sample(start) or self._sample

    def _forward(self, module: nn.Module, *_: object) -> None:
        if not self._in_loop:  # what came before was set-up
            self._in_loop = True
            self._keep()
            self._start_log()
        self._is_aside = MODES_RECOMPILE and self._ops_left > 0 and any(map(is_compiled, module.modules()))
        self._follow()

    def _backward(self, call: BackwardCall) -> None:
        run = self.run
        self._is_aside, self._in_loop = False, True
        if not self._ops_left:
            return
        self._ops_left = max(self._ops_left, MAX_OPS - len(self._log))
        # Reading the graph would run the hooks that unpack or recompute its tensors.
        if not (run.repacks_saved_tensors or run.recomputes):
            self._watch.want(False)
            with run.working():
                self._log.saved_bytes = max(bytes_saved_for(call), self._log.saved_bytes or 0)
            self._follow()

    def _step(self, kind: StepKind, count: int) -> None:
        if count == 1:
            self._keep() if self._ops_left else self._start_log()
            self._step_start = len(self._log)
            if self.run.plan.request.compile and (kind == "update" or not torch.is_grad_enabled()):
                self._ops_left = 0  # the first step is the only one that runs eagerly
        elif count == 2 and self._ops_left:
            self._keep(self._step_start)
            self._ops_left = 0
        self._follow()
        if kind == "update" and count >= 2 and not self._watch.is_on:
            self._is_finished = True
            for event, listener in self._listeners:
                event.discard(listener)

    def conclude(self, error: BaseException | None) -> None:
        if self._ops_left and not self.run.steps:
            self._keep()

    def frame(self) -> dict[str, Any]:
        return self._sample.fields if self._sample else {}
