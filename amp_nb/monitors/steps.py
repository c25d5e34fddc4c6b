"""Counts and times the iterations of the user's loop, and follows its loss.

A loop is known by its optimizer steps; without those by its backward passes, and without those by its
model calls. Several optimizers or models share one step until one of them comes round again.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, in_backward, under_torch_func
from amp_nb.core.context import Context, Part
from amp_nb.core.events import StepKind
from amp_nb.core.module_calls import OUTSIDE, THREAD
from amp_nb.monitors.clock import Clock, Moment
from amp_nb.monitors.loss_curves import Curve, Loss, LossCurves
from amp_nb.monitors.phases import Break, Phases
from amp_nb.monitors.series import Sample, Series
from amp_nb.monitors.skipped_steps import warn_of_skips
from amp_nb.monitors.time_split import TimeSplit
from amp_nb.state.models import Model

WARM_UP_STEPS = 2
# Frames come less often where drawing one would take more than this share of the loop's time.
TICK_SECONDS, MAX_TICK_SECONDS, TICK_SHARE = 0.25, 0.45, 0.003
MAX_UNREAD = 256
MAX_LOSSES_PER_STEP = 1024
KINDS = ("forward", "backward", "update")


def _if_a_loss(output: Any) -> list[Loss]:
    is_scalar = isinstance(output, torch.Tensor) and output.numel() == 1
    return [output.detach()] if is_scalar and not (output.is_complex() or output.is_meta) else []


class Loop:
    """The steps of one kind."""

    def __init__(self, kind: StepKind, start: Any) -> None:
        self.kind, self.rank = kind, KINDS.index(kind)
        self.count = self.skipped = 0
        self.members: set[int] = set()  # the optimizers or models that took part in the current step
        self.last_mark = start
        self.unread: deque[tuple[int, Any, Any, Sequence[Break], bool]] = deque()
        self.skipped_at: deque[int] = deque(maxlen=200)
        self.timed, self.untimed = Sample(), Sample(16)
        self.times, self.scales = Series(), Series()
        self.next_split = 0  # the step at whose end TimeSplit is next told


class Steps(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.loop = Loop("forward", None)
        self._start: Any = None
        self._next_tick = time.perf_counter() + TICK_SECONDS
        self._overflowed = self._has_failed = self._was_disturbed = False
        self._losses: list[Loss] = []  # of the passes since the last optimizer step
        self._differentiated: list[Loss] = []  # the last one given to autograd.grad
        self._updates_in_backward: list[tuple[Optimizer, bool]] = []
        self._new_model = False  # since the last optimizer step
        self._last_optimizer: Callable[[], Optimizer | None] = lambda: None
        self._member = 0  # the number by which that optimizer is known in the loop
        self._curve: Curve | None = None  # and the curve of its loss
        self._clock = Clock(run.backend)
        self._curves = LossCurves(run)
        self._phases = Phases(run, self._clock, lambda: self.loop.last_mark)
        self._split = TimeSplit(run, self._clock)
        events = run.events
        events.model.listen(self._model)
        events.forward.listen(self._first_activity)
        events.backward.listen(self._first_activity)
        events.forward_done.listen(self._forward_done)
        events.backward_done.listen(self._backward_done)
        events.overflow.listen(self._overflow)
        events.disturbed.listen(self._disturbed)
        events.update_done.listen(self._update_done)

    def _model(self, module: torch.nn.Module, model: Model) -> None:
        self._new_model |= model.has_weights

    def _first_activity(self, *_: Any) -> None:
        self.run.events.forward.discard(self._first_activity)
        self.run.events.backward.discard(self._first_activity)
        self._start = self.loop.last_mark = self.run.backend.mark()

    def _forward_done(self, module: torch.nn.Module, output: Any) -> None:
        if self.loop.rank == 0 and not under_torch_func():
            self._took_part(self.loop, id(module), False, [])
        elif time.perf_counter() > self._next_tick and not under_torch_func():
            self._tick()

    def _disturbed(self) -> None:
        self._was_disturbed = True

    def _overflow(self, late: bool) -> None:
        self._overflowed = True

    def _backward_done(self, call: BackwardCall) -> None:
        if call.create_graph and not call.accumulate_grad:
            return  # a gradient penalty: the pass that trains comes later
        losses: list[Loss]
        if call.loss_value is not None:
            losses = [call.loss_value]
        else:
            losses = _if_a_loss(call.outputs[0] if call.unscaled_loss is None else call.unscaled_loss)
        if call.accumulate_grad:
            if len(self._losses) < MAX_LOSSES_PER_STEP:
                self._losses += losses
        else:
            self._differentiated = losses
        if self.loop.rank <= 1:
            overflowed, self._overflowed = self._overflowed, False
            self._took_part(self._promoted("backward"), 0, overflowed, losses)
        while self._updates_in_backward:
            self._update_done(*self._updates_in_backward.pop(0))

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        if in_backward():
            self._updates_in_backward.append((optimizer, skipped))
            return
        losses, self._losses = self._losses or self._differentiated, []
        if len(losses) > 1 and isinstance(optimizer, torch.optim.LBFGS):
            del losses[:-1]  # many evaluations of one loss, not parts of a sum
        if self._new_model or self._last_optimizer() is not optimizer:
            self._meet(optimizer, bool(losses))
        elif self._curve is not None:
            self._curve.is_repeated = True
        self._differentiated = []
        self._took_part(self.loop, self._member, skipped, losses, self._curve)

    def _meet(self, optimizer: Optimizer, has_loss: bool) -> None:
        """Works out whose step this is. A loop with a single optimizer does that only at first."""
        if self._new_model and (self.loop.count > 1 or self._last_optimizer() is None):
            self.loop.members.clear()  # the next fold of a sweep, and not a partner in the same step
        self._promoted("update")
        # Known by its first weight, as a loop may make a new optimizer for the same model.
        weights = optimizer.param_groups[0]["params"] if optimizer.param_groups else ()
        first = weights[0] if weights else optimizer
        self._member = id(first)
        self._curve = self._curves.curve_of(optimizer, first, self._new_model) if has_loss else None
        self._new_model, self._last_optimizer = False, weakref.ref(optimizer)

    def _promoted(self, kind: StepKind) -> Loop:
        if self.loop.kind != kind:
            self.loop = Loop(kind, self._start)
            self._curves.start_again()
            self._split.start_again()
        return self.loop

    def _took_part(
        self, loop: Loop, member: int, skipped: bool, losses: list[Loss], curve: Curve | None = None
    ) -> None:
        members = loop.members
        ends_step = not members or member in members
        if ends_step:
            members.clear()
            self._end_step(loop, skipped)
        if losses and loop.last_mark is not None:
            self._curves.unread.append((loop.count, losses, curve, self._curves.main if ends_step else None))
        if len(members) < MAX_UNREAD:
            members.add(member)
        if skipped and not (loop.skipped_at and loop.skipped_at[-1] == loop.count):
            loop.skipped += 1
            loop.skipped_at.append(loop.count)
        if ends_step:
            self.run.events.step(loop.kind, loop.count)
        if time.perf_counter() > self._next_tick:
            self._tick()
        if loop.count % MAX_UNREAD == 0 and len(loop.unread) >= MAX_UNREAD:
            self._collect(wait=False)

    def _end_step(self, loop: Loop, skipped: bool) -> None:
        run = self.run
        run.events.step_ending()
        count = loop.count = run.steps = loop.count + 1
        mark = run.backend.mark()
        is_timed = count > WARM_UP_STEPS and not (self._was_disturbed or skipped)
        breaks: Sequence[Break] = ()
        if self._phases.breaks:
            found, self._phases.breaks = self._phases.breaks, []
            breaks = found if loop.rank and count > 1 else ()  # before that, evaluating was the loop
        loop.unread.append((count, loop.last_mark, mark, breaks, is_timed))
        loop.last_mark, self._was_disturbed = mark, False
        if count >= loop.next_split:
            loop.next_split = self._split.end_step(count, Moment(mark, time.perf_counter()), breaks, is_timed)
        if run.loss_scale is not None:
            loop.scales.add(count, run.loss_scale)

    def _tick(self) -> None:
        if (
            threading.get_ident() != self.run.thread
            or THREAD.where != OUTSIDE
            or self.run.backend.busy_capturing()
        ):
            return
        self._collect(wait=False)
        start = time.thread_time()
        with self.run.working():
            self.run.events.tick()
        pause = min((time.thread_time() - start) / TICK_SHARE, MAX_TICK_SECONDS)
        self._next_tick = time.perf_counter() + max(pause, TICK_SECONDS)

    def _collect(self, wait: bool) -> None:
        """Take in the times and losses that the device has finished."""
        backend, loop = self.run.backend, self.loop
        if backend.busy_capturing():
            return
        if wait and loop.unread:
            backend.synchronize()
        while loop.unread and (wait or loop.unread[0][2] is None or backend.reached(loop.unread[0][2])):
            step, earlier, later, breaks, is_timed = loop.unread.popleft()
            seconds = self._clock.seconds_between(earlier, later)
            if seconds is None:
                continue
            for each in breaks:
                seconds -= self._clock.seconds_between(each.start.mark, each.end.mark) or 0
            (loop.timed if is_timed else loop.untimed).add(1000 * seconds)
            if is_timed:
                loop.times.add(step, 1000 * seconds)
        self._split.collect(wait)
        self._curves.collect(wait)

    def conclude(self, error: BaseException | None) -> None:
        self._has_failed = error is not None
        try:
            self._collect(wait=True)
        except RuntimeError:
            if error is None:  # otherwise the device failed, and the cell's own error says how
                raise

    def frame(self) -> dict[str, Any]:
        if (calls := self._phases.evaluation_calls()) or self.loop.rank:
            self.run.details["phase"] = {"name": "evaluation" if calls else "training", "calls": calls}
        return {} if self._is_in_first_training_step() else self._fields()

    def _is_in_first_training_step(self) -> bool:
        """Its model call is then no evaluation step."""
        return not self.loop.rank and self.loop.count == 1 and self._phases.trained_in >= 0

    def report(self) -> dict[str, Any]:
        self.run.details.pop("phase", None)
        return {} if self._has_failed and self._is_in_first_training_step() else self._fields()

    def revise(self, fields: dict[str, Any]) -> None:
        if fields.get("skipped_steps"):
            warn_of_skips(self.run, fields)

    def _fields(self) -> dict[str, Any]:
        loop = self.loop
        quartiles = loop.timed.quartiles()
        # A run too short to get past its warm-up has only that to show.
        fastest_untimed = min(loop.untimed.values, default=None)
        return {
            "steps": loop.count,
            "skipped_steps": loop.skipped,
            "skipped_at": tuple(loop.skipped_at),
            "step_kind": None if not loop.count else "training" if loop.rank else "evaluation",
            "step_ms": quartiles[1] if quartiles else fastest_untimed,
            "step_ms_quartiles": quartiles[::2] if quartiles else None,
            "timed_steps": loop.timed.count,
            "step_times": loop.times.points(),
            **self._split.fields(),
            **self._curves.fields(),
            "loss_scale": self.run.loss_scale,
            "loss_scales": loop.scales.points(),
        }
