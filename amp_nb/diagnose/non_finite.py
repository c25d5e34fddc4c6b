"""Notices a non-finite loss or gradient while its batch and weights are still at hand.

Where reading a value would make the host wait, the news comes from the loss scaler or, some steps late,
from the stream of losses.
"""

import math
import threading
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from amp_nb.backends.base import Reading
from amp_nb.compat.autograd import BackwardCall
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase, StepKind
from amp_nb.core.naming import number, users_line
from amp_nb.diagnose.batches import MAX_CALLS, Batches
from amp_nb.diagnose.diagnosis import explain_backward, explain_forward
from amp_nb.diagnose.explanations import Explanations, word
from amp_nb.diagnose.fault import DEBUG_ADVICE, UNKNOWN, Fault
from amp_nb.diagnose.loss_faults import bad_variables, explain_outside, lead
from amp_nb.monitors.skipped_steps import can_skip
from amp_nb.precision.scaling.unscaled import has_non_finite_gradient

WARM_UP = 2  # steps that are not timed, and so may wait for the device
WORTH_A_READING = 0.004  # seconds: a shorter step would feel the cost of starting one
HOPELESS_SCALE = 2.0**-10  # above it, a lower scale may still cure an overflow
HUGE_LOSS = 1e7  # about fp16's limit over that scale


class NonFinite(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._explanations = Explanations(run)
        self._batches = Batches(run, self._explanations)
        self._is_synchronous = not run.backend.asynchronous
        self._unjudged: deque[Tensor] = deque(maxlen=MAX_CALLS)
        self._unread: tuple[Reading, Tensor] | None = None
        self._passes = self._finished = 0
        self._last_pass = 0.0
        events = run.events
        # On XLA a read compiles a graph, and so can a tensor that stays alive.
        if run.debug or run.plan.device != "xla":
            self._batches.listen()
            events.backward.listen(self._backward)
        events.overflow.listen(self._overflow)
        events.update.listen(self._update)
        events.update_done.listen(self._update_done, Phase.DIAGNOSE)
        events.step.listen(self._step)
        events.loss.listen(self._late_loss)

    def install(self, stack: ExitStack) -> None:
        self._explanations.thread = threading.get_ident()
        stack.callback(self._explanations.pause_tracing)

    def restore(self) -> None:
        self._batches.release()
        self._unjudged.clear()
        self._unread = None

    def _backward(self, call: BackwardCall) -> None:
        run = self.run
        loss = call.outputs[0] if run.unscaled_loss is None else run.unscaled_loss
        if type(loss) is not Tensor or loss.numel() != 1 or not loss.dtype.is_floating_point:
            return
        self._passes += 1
        if self._is_synchronous and loss.is_cpu:
            call.loss_value = value = loss.item()
            self._judge(loss, value)
        elif run.debug or self._passes <= WARM_UP:
            if (reading := self._start_reading(loss)) and (values := reading(True)):
                self._judge(loss, values[0])
        elif run.plan.dtype == "float16" or run.unscaled_loss is not None:
            self._unjudged.append(loss)  # until a step is skipped
        else:
            self._read_if_worth_it(loss)

    def _start_reading(self, loss: Tensor) -> Reading | None:
        if loss.is_meta or not self._explanations.awaits_loss or self.run.backend.busy_capturing():
            return None
        with self.run.working():
            return self.run.backend.read([loss.detach()])

    def _read_if_worth_it(self, loss: Tensor) -> None:
        """The device has often finished the forward pass by the time of the update, which can then know."""
        now, last = time.perf_counter(), self._last_pass
        self._last_pass, self._unread = now, None
        if now - last > WORTH_A_READING and (reading := self._start_reading(loss)):
            self._unread = reading, loss
            self.run.events.update.listen(self._poll)

    def _poll(self, optimizer: Any) -> None:
        unread, self._unread = self._unread, None
        if unread is not None and (values := unread[0](False)) is not None:
            self._judge(unread[1], values[0])

    def _judge(self, loss: Tensor, value: float) -> None:
        explanations = self._explanations
        if math.isfinite(value):
            explanations.last_loss = value
            if self._passes == 1:
                explanations.first_loss = value
        elif explanations.awaits_loss:
            step = self._finished + 1
            headline = f"The loss was {word(value)} at step {step}."
            explanations.explain("loss", step, headline, lambda: self._examine_loss(loss))

    def _examine_loss(self, loss: Tensor) -> Fault:
        calls = self._batches.calls()
        faults = (explain_forward(self.run, call) for call in calls)
        return next(filter(None, faults), None) or explain_outside(self.run, calls, loss, users_line())

    def _overflow(self) -> None:
        while self._unjudged and self._explanations.awaits_loss:
            loss = self._unjudged.popleft()
            self._judge(loss, loss.item())
        if (self.run.loss_scale or math.inf) <= HOPELESS_SCALE:
            self._gradient_failed()

    def _update(self, optimizer: Any) -> None:
        run = self.run
        is_cheap = self._finished < WARM_UP and run.plan.device == "cpu"
        if self._explanations.training_failed or can_skip(run) or not (run.debug or is_cheap):
            run.events.update.discard(self._update)
        elif has_non_finite_gradient(optimizer):
            self._gradient_failed()

    def _update_done(self, optimizer: Any, skipped: bool) -> None:
        run = self.run
        if run.loss_scale is not None or not can_skip(run):  # amp_nb's scaler tells of its own overflows
            run.events.update_done.discard(self._update_done)
        elif skipped:
            self._overflow()
            if not run.uses_own_scaler:
                self._gradient_failed()

    def _gradient_failed(self) -> None:
        if not self._explanations.training_failed:
            step = self._finished + 1
            headline = f"The gradients were not finite at step {step}."
            self._explanations.explain("gradient", step, headline, self._examine_gradients)

    def _examine_gradients(self) -> Fault:
        faults = (explain_backward(self.run, call) for call in reversed(self._batches.calls()))
        cause, advice = (
            "The loss itself is finite.",
            "Check any root, norm, power or log in the loss at zero.",
        )
        loss = abs(self._explanations.last_loss)
        if self.run.plan.dtype == "float16" and loss > HUGE_LOSS:
            cause = f"The loss is finite, but at {number(loss)} its gradients are likely beyond fp16's limit."
            advice = "Normalise the targets, or use bf16."
        return next(filter(None, faults), Fault(UNKNOWN, cause, advice, worth_tracing=True))

    def _step(self, kind: StepKind, count: int) -> None:
        if kind == "update" or (kind == "backward" and count > 1):  # after the first pass an update may come
            self._finished = count
            self._batches.recent.clear()
            self._unjudged.clear()
        elif kind == "backward":
            self.run.events.forward.listen(self._first_pass_was_a_step)

    def _first_pass_was_a_step(self, *_: Any) -> None:
        self._finished = max(self._finished, 1)
        self.run.events.forward.discard(self._first_pass_was_a_step)

    def _late_loss(self, step: int, value: float) -> None:
        if not math.isfinite(value) and not self._explanations.training_failed:
            fault = Fault(UNKNOWN, "The batch and the weights of that step are gone.", DEBUG_ADVICE)
            if self.run.plan.device != "xla":
                fault.cause += lead(bad_variables(self.run))
            self._explanations.record(
                "loss", step, f"The loss was first {word(value)} at step {step}.", fault
            )
