"""Counts and times the iterations of the user's loop, and follows its loss.

A loop is known by its optimizer steps; without those by its backward passes, and without those by its
model calls. Several optimizers or models share one step until one of them comes round again.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from amp_nb.backends.base import Reading
from amp_nb.compat.autograd import BackwardCall, in_backward, under_torch_func
from amp_nb.core.context import Context, Part
from amp_nb.core.events import StepKind
from amp_nb.core.module_calls import OUTSIDE, THREAD
from amp_nb.monitors.series import Sample, Series
from amp_nb.state.models import Model

WARM_UP_STEPS = 2
TICK_SECONDS = 0.25
MAX_UNREAD = 256
MAX_LOSSES_PER_STEP = 1024
KINDS = ("forward", "backward", "update")

Loss = torch.Tensor | float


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
        self.unread: deque[tuple[int, Any, Any, bool]] = deque()
        self.skipped_at: deque[int] = deque(maxlen=200)
        self.timed, self.untimed = Sample(), Sample(16)
        self.times, self.losses, self.scales, self.memory = Series(), Series(), Series(), Series()


class Steps(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.loop = Loop("forward", None)
        self._start: Any = None
        self._thread = 0
        self._next_tick = 0.0
        self._overflowed = False
        self._losses: list[Loss] = []  # of the passes since the last optimizer step
        self._differentiated: list[Loss] = []  # the last one given to autograd.grad
        self._unread_losses: list[tuple[Loop, int, list[Loss]]] = []
        self._readings: deque[tuple[list[tuple[Loop, int, list[Loss]]], Reading]] = deque()
        self._updates_in_backward: list[tuple[Any, bool]] = []
        self._peak_memory: int | None = None
        self._new_model = False  # since the last optimizer step
        self._last_optimizer: Callable[[], Any] = lambda: None
        events = run.events
        events.model.listen(self._model)
        events.forward.listen(self._first_activity)
        events.backward.listen(self._first_activity)
        events.forward_done.listen(self._forward_done)
        events.backward_done.listen(self._backward_done)
        events.overflow.listen(self._overflow)
        events.update_done.listen(self._update_done)

    def install(self, stack: ExitStack) -> None:
        self._thread = threading.get_ident()
        if not self._next_tick:
            self._next_tick = time.perf_counter() + TICK_SECONDS
            self.run.backend.reset_peak_memory()

    def _model(self, module: torch.nn.Module, model: Model) -> None:
        self._new_model |= model.has_weights

    def _first_activity(self, *_: Any) -> None:
        self.run.events.forward.discard(self._first_activity)
        self.run.events.backward.discard(self._first_activity)
        self._start = self.loop.last_mark = self.run.backend.mark()

    def _forward_done(self, module: torch.nn.Module, output: Any) -> None:
        if self.loop.rank == 0 and not self.run.own_work and not under_torch_func():
            self._took_part(self.loop, id(module), False, [])
        elif time.perf_counter() > self._next_tick and not under_torch_func():
            self._tick()

    def _overflow(self) -> None:
        self._overflowed = True

    def _backward_done(self, call: BackwardCall) -> None:
        if call.create_graph and not call.accumulate_grad:
            return  # a gradient penalty: the pass that trains comes later
        loss, self.run.unscaled_loss = self.run.unscaled_loss, None
        losses: list[Loss]
        if call.loss_value is not None:
            losses = [call.loss_value]
        else:
            losses = _if_a_loss(call.outputs[0] if loss is None else loss)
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

    def _update_done(self, optimizer: Any, skipped: bool) -> None:
        if in_backward():
            self._updates_in_backward.append((optimizer, skipped))
            return
        if isinstance(optimizer, torch.optim.LBFGS):
            del self._losses[:-1]  # many evaluations of one loss, not parts of a sum
        if self._new_model and (self.loop.count > 1 or self._last_optimizer() is None):
            self.loop.members.clear()  # the next fold of a sweep, and not a partner in the same step
        if self._new_model or self._last_optimizer() is not optimizer:
            self._new_model, self._last_optimizer = False, weakref.ref(optimizer)
        # Known by its first weight, as a loop may make a new optimizer for the same model.
        weights = optimizer.param_groups[0]["params"] if optimizer.param_groups else ()
        losses, self._losses, self._differentiated = self._losses or self._differentiated, [], []
        self._took_part(self._promoted("update"), id(weights[0] if weights else optimizer), skipped, losses)

    def _promoted(self, kind: StepKind) -> Loop:
        if self.loop.kind != kind:
            self.loop = Loop(kind, self._start)
        return self.loop

    def _took_part(self, loop: Loop, member: int, skipped: bool, losses: list[Loss]) -> None:
        __tracebackhide__ = True
        run = self.run
        starts_step = not loop.members or member in loop.members
        if starts_step:
            if run.events.step_ending.listeners:
                run.events.step_ending()
            loop.members.clear()
            loop.count = run.steps = loop.count + 1
            mark = run.backend.mark()
            is_timed = loop.count > WARM_UP_STEPS and not (run.untimed or skipped)
            loop.unread.append((loop.count, loop.last_mark, mark, is_timed))
            loop.last_mark, run.untimed = mark, False
            if losses and mark is not None:
                self._unread_losses.append((loop, loop.count, losses))
            if run.loss_scale is not None:
                loop.scales.add(loop.count, run.loss_scale)
        if len(loop.members) < MAX_UNREAD:
            loop.members.add(member)
        if skipped and not (loop.skipped_at and loop.skipped_at[-1] == loop.count):
            loop.skipped += 1
            loop.skipped_at.append(loop.count)
        if starts_step:
            for listener in run.events.step.listeners:
                listener(loop.kind, loop.count)
        if time.perf_counter() > self._next_tick:
            self._tick()
        if len(loop.unread) >= MAX_UNREAD and loop.count % MAX_UNREAD == 0:
            self._collect(wait=False)

    def _tick(self) -> None:
        if (
            threading.get_ident() != self._thread
            or THREAD.where != OUTSIDE
            or self.run.backend.busy_capturing()
        ):
            return
        self._collect(wait=False)
        self._note_memory()
        with self.run.working():
            self.run.events.tick()
        self._next_tick = time.perf_counter() + TICK_SECONDS

    def _collect(self, wait: bool) -> None:
        """Take in the times and losses that the device has finished."""
        backend, loop = self.run.backend, self.loop
        if backend.busy_capturing():
            return
        if wait and loop.unread:
            backend.synchronize()
        while loop.unread and (wait or loop.unread[0][2] is None or backend.reached(loop.unread[0][2])):
            step, earlier, later, is_timed = loop.unread.popleft()
            if earlier is not None and later is not None:
                milliseconds = 1000 * backend.seconds_between(earlier, later)
                (loop.timed if is_timed else loop.untimed).add(milliseconds)
                if is_timed:
                    loop.times.add(step, milliseconds)
        if self._unread_losses:
            unread, self._unread_losses = self._unread_losses, []
            tensors = [loss for _, _, parts in unread for loss in parts if not isinstance(loss, float)]
            with self.run.working():
                self._readings.append((unread, backend.read(tensors) if tensors else lambda wait: []))
        while self._readings and (values := self._readings[0][1](wait)) is not None:
            arrived = iter(values)
            for owner, step, parts in self._readings.popleft()[0]:
                loss = sum([each if isinstance(each, float) else next(arrived) for each in parts])
                if owner is loop:
                    loop.losses.add(step, loss)
                    for listener in self.run.events.loss.listeners:
                        listener(step, loss)

    def _note_memory(self) -> None:
        memory = self.run.backend.memory()
        if memory is not None:
            self._peak_memory = max(memory, self._peak_memory or 0)
            self.loop.memory.add(self.loop.count, memory)

    def conclude(self, error: BaseException | None) -> None:
        try:
            self._collect(wait=True)
            self._note_memory()
        except RuntimeError:
            if error is None:  # otherwise the device failed, and the cell's own error says how
                raise

    def frame(self) -> dict[str, Any]:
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
            "loss": loop.losses.last[1] if loop.losses.last else None,
            "losses": loop.losses.points(),
            "loss_scale": self.run.loss_scale,
            "loss_scales": loop.scales.points(),
            "memory_bytes": self._peak_memory,
            "memory": loop.memory.points(),
        }
