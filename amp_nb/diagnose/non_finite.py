"""Notices a non-finite loss or gradient while its batch and weights are still at hand.

Where reading a value would make the host wait, the news comes from the loss scaler or, some steps late,
from the stream of losses.
"""

import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.features import Feature
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase, StepKind
from amp_nb.core.late_reads import LateReads
from amp_nb.core.naming import number, users_line
from amp_nb.diagnose.batches import MAX_CALLS, Batches
from amp_nb.diagnose.diagnosis import explain_backward, explain_forward
from amp_nb.diagnose.explanations import Explanations, word
from amp_nb.diagnose.fault import DEBUG_ADVICE, UNKNOWN, Fault
from amp_nb.diagnose.held_inputs import InputsFreed
from amp_nb.diagnose.loss_faults import bad_variables, explain_outside, lead
from amp_nb.monitors.skipped_steps import can_skip
from amp_nb.precision.scaling.gradients import largest
from amp_nb.precision.scaling.own_scaler import uses_own_scaler
from amp_nb.precision.scaling.unscaled import has_non_finite_gradient
from amp_nb.spec.advice import wider_range
from amp_nb.state.models import Model
from amp_nb.state.optimizer_state import weights_of
from amp_nb.state.weight_sample import can_sample

WARM_UP = 2  # steps that are not timed, and so may wait for the device
WORTH_A_READING = 0.004  # seconds: a shorter step would feel the cost of starting one
HOPELESS_SCALE = 2.0**-10  # above it, a lower scale may still cure an overflow
HUGE_LOSS = 1e7  # about fp16's limit over that scale


class NonFinite(Part):
    needs = (Feature.DIAGNOSIS,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._explanations = Explanations(run)
        self._divergence = self._explanations.divergence
        self._batches = Batches(run, self._explanations)
        self._is_synchronous = not run.backend.asynchronous
        self._unjudged: deque[tuple[Tensor, int]] = deque(maxlen=MAX_CALLS)  # each with its batch's number
        self._reads = LateReads(run)
        self._passes = self._finished = self._last_step_before_cure = 0
        self._has_new_model = True
        self._last_pass = 0.0
        events = run.events
        # On XLA a read compiles a graph, and so can a tensor that stays alive.
        if run.debug or run.plan.device != "xla":
            self._batches.listen()
            events.backward.listen(self._backward)
        if run.plan.dtype == "float16":
            events.update.listen(self._first_update)
        events.model.listen(self._new_model)
        events.cured.listen(self._cured)
        events.overflow.listen(self._overflow)
        events.update.listen(self._update)
        events.update_done.listen(self._update_done, Phase.DIAGNOSE)
        events.step.listen(self._step)
        events.loss.listen(self._late_loss)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._explanations.pause_tracing)

    def restore(self) -> None:
        self._batches.release()
        self._unjudged.clear()
        self._reads.clear()

    def conclude(self, error: BaseException | None) -> None:
        self._explanations.publish_held()

    def _cured(self) -> None:
        self._last_step_before_cure = self.run.steps + 1
        self._unjudged.clear()
        self._batches.watch_outputs_again()
        self._explanations.forget_cured()

    def _new_model(self, module: nn.Module, model: Model) -> None:
        self._has_new_model |= model.has_weights

    def _backward(self, call: BackwardCall) -> None:
        run, batches = self.run, self._batches
        batches.is_spent = not call.retain_graph
        loss = call.outputs[0] if call.unscaled_loss is None else call.unscaled_loss
        if type(loss) is not Tensor or loss.numel() != 1 or not loss.dtype.is_floating_point:
            return
        self._passes += 1
        if self._is_synchronous and loss.is_cpu:
            call.loss_value = value = loss.item()
            self._judge(loss, batches.number, (value,))
        elif run.debug or self._passes <= WARM_UP:
            self._start_reading(loss)
            self._reads.collect(wait=True)
        elif run.plan.dtype == "float16" or call.unscaled_loss is not None:
            self._unjudged.append((loss, batches.number))  # until a step is skipped
        else:
            self._read_if_worth_it(loss)

    def _start_reading(self, loss: Tensor) -> None:
        if not loss.is_meta and self._explanations.awaits_loss and not self.run.backend.busy_capturing():
            self._reads.start([loss.detach()], partial(self._judge, loss, self._batches.number))

    def _read_if_worth_it(self, loss: Tensor) -> None:
        """The device has often finished the forward pass by the time of the update, which can then know."""
        last, self._last_pass = self._last_pass, time.perf_counter()
        self._reads.clear()
        if self._last_pass - last > WORTH_A_READING:
            self._start_reading(loss)
            self.run.events.update.listen(self._poll)

    def _poll(self, optimizer: Optimizer) -> None:
        self._reads.collect()
        self._reads.clear()  # after the update, the weights are no longer those that made the loss

    def _judge(self, loss: Tensor, batch: int, values: Sequence[float]) -> None:
        explanations, value = self._explanations, values[0]
        if math.isfinite(value):
            self._divergence.last_loss = value
            if self._has_new_model:
                self._has_new_model = False
                self._divergence.start(value)
        elif explanations.awaits_loss:
            step = self._finished + 1
            headline = f"The loss was {word(value)} at step {step}."
            explanations.explain("loss", step, headline, lambda: self._examine_loss(loss, batch))

    def _examine_loss(self, loss: Tensor, batch: int) -> Fault:
        if batch != self._batches.number:  # an earlier one of the batches that this step accumulated
            raise InputsFreed
        calls = self._batches.calls()
        faults = (explain_forward(self.run, call) for call in calls)
        return next(filter(None, faults), None) or explain_outside(self.run, calls, loss, users_line())

    def _overflow(self, late: bool) -> None:
        while self._unjudged and self._explanations.awaits_loss:
            loss, batch = self._unjudged.popleft()
            self._judge(loss, batch, [loss.item()])
        if (self.run.loss_scale or math.inf) <= HOPELESS_SCALE:
            self._gradient_failed()

    def _first_update(self, optimizer: Optimizer) -> None:
        run = self.run
        if run.skip_update or run.backend.busy_capturing():
            return
        run.events.update.discard(self._first_update)
        gradients = [
            each.grad for each in weights_of(optimizer) if can_sample(each) and each.grad is not None
        ]
        with run.working():  # one read in all, unless the last weight's gradient is zero
            is_zero = bool(gradients) and all(largest([each]) == 0 for each in reversed(gradients))
        if is_zero:
            self._explanations.explain_zero_gradients(self._finished + 1)

    def _update(self, optimizer: Optimizer) -> None:
        run = self.run
        is_cheap = self._finished < WARM_UP and run.plan.device == "cpu"
        if self._explanations.training_failed or can_skip(run) or not (run.debug or is_cheap):
            run.events.update.discard(self._update)
        elif has_non_finite_gradient(optimizer):
            self._gradient_failed()

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        run = self.run
        if run.loss_scale is not None or not can_skip(run):  # amp_nb's scaler tells of its own overflows
            run.events.update_done.discard(self._update_done)
        elif skipped:
            self._overflow(late=True)
            if not uses_own_scaler(run):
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
        loss = abs(self._divergence.last_loss)
        if self.run.plan.dtype == "float16" and loss > HUGE_LOSS:
            cause = f"The loss is finite, but at {number(loss)} its gradients are likely beyond fp16's limit."
            advice = f"Normalise the targets, or use {wider_range(self.run.plan.runtime)}."
        return next(filter(None, faults), Fault(UNKNOWN, cause, advice, worth_tracing=True))

    def _step(self, kind: StepKind, count: int) -> None:
        if kind == "update" or (kind == "backward" and count > 1):  # after the first pass an update may come
            self._finished = count
            self._batches.recent.clear()
            self._unjudged.clear()
            if self._explanations.training_failed:
                self._explanations.publish_held(count)
        elif kind == "backward":
            self.run.events.forward.listen(self._first_pass_was_a_step)

    def _first_pass_was_a_step(self, *_: object) -> None:
        self._finished = max(self._finished, 1)
        self.run.events.forward.discard(self._first_pass_was_a_step)

    def _late_loss(self, step: int, value: float) -> None:
        if math.isfinite(value):
            if not self._is_synchronous:
                self._divergence.last_loss = value
        elif not self._explanations.training_failed and step > self._last_step_before_cure:
            fault = Fault(UNKNOWN, "The batch and the weights of that step are gone.", DEBUG_ADVICE)
            if self.run.plan.device != "xla":
                fault.cause += lead(bad_variables(self.run))
            self._explanations.record(
                "loss", step, f"The loss was first {word(value)} at step {step}.", fault
            )
