"""Notices a non-finite loss, gradient or output while its batch and weights are still at hand.

A healthy step only remembers its batch. Where reading a value would make the host wait, the news comes from
the loss scaler or, some steps late, from the stream of losses.
"""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.backends.base import Reading
from amp_nb.engine.context import Context, Part
from amp_nb.guards import naming
from amp_nb.guards.diagnosis import explain_backward, explain_forward
from amp_nb.guards.fault import CODES, DEBUG_ADVICE, NOT_PRECISION, UNKNOWN, Fault
from amp_nb.guards.next_step import NextStep
from amp_nb.guards.outside import bad_variables, explain_outside, refine
from amp_nb.guards.replay import Call, CannotReplay, floats_in
from amp_nb.guards.skips import has_non_finite_gradient
from amp_nb.guards.trace import Origin
from amp_nb.internals.autograd import BackwardCall, next_node_number, under_torch_func

MAX_CALLS = 4
WARM_UP = 2  # steps that are not timed, and so may wait for the device
WORTH_A_READING = 0.004  # seconds a step, of which starting one takes about a hundredth
DIVERGED = 100.0


class NonFinite(Part):
    def __init__(self, run: Context, every_step: bool) -> None:
        super().__init__(run)
        self._every_step = every_step
        self._calls: deque[Call] = deque(maxlen=MAX_CALLS)
        self._current: Call | None = None
        self._losses: deque[Tensor] = deque(maxlen=MAX_CALLS)
        self._passes = self._finished = self._thread = self._first_node = 0
        self._first_loss = self._last_loss = math.nan
        self._seen: dict[str, int] = {}  # the step at which the loss, a gradient or an output first failed
        self._faults: dict[str, tuple[str, Fault]] = {}
        self._next_step: NextStep | None = None
        self._sampled_models: set[int] = set()
        self._is_synchronous = not run.backend.asynchronous
        self._last_pass = 0.0
        self._unread_loss: tuple[Reading, Tensor] | None = None
        self._output_due = True
        self._unread_output: tuple[Reading, Call] | None = None
        events = run.events
        # On XLA a read compiles a graph, and so can a tensor that stays alive.
        if every_step or run.plan.device != "xla":
            events.forward.append(self._forward)
            events.forward_done.insert(0, self._forward_done)
            events.backward.append(self._backward)
        events.overflow.append(self._overflow)
        events.update.append(self._update)
        events.update_done.insert(0, self._update_done)
        events.step.append(self._step)
        events.loss.append(self._late_loss)
        events.tick.append(self._tick)

    def install(self, stack: ExitStack) -> None:
        self._thread = threading.get_ident()
        stack.callback(self._pause_tracing)

    def _pause_tracing(self) -> None:
        if self._next_step is not None:
            self._next_step.pause()

    def restore(self) -> None:
        self._calls.clear()
        self._losses.clear()
        self._current = self._unread_output = self._unread_loss = None

    def _forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        frame: Any = sys._getframe(2)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(naming.PACKAGE):
            frame = frame.f_back
        line = frame.f_code.co_filename, frame.f_lineno
        self._current = Call(module, args, kwargs, line, torch.is_grad_enabled())
        self._first_node = next_node_number()

    def _forward_done(self, module: nn.Module, output: Any) -> None:
        call, self._current = self._current, None
        if call is None or call.module is not module or self.run.own_work or under_torch_func():
            return
        if call.with_grad:
            call.nodes = range(self._first_node, next_node_number())
            self._calls.append(call)
        if not (call.with_grad and module.training) and self.run.plan.autocast and not self._seen:
            self._check_output(call, output)

    def _check_output(self, call: Call, output: Any) -> None:
        """Evaluation has no loss to watch. The largest value shows NaN and inf, and passes over a mask."""
        run = self.run
        values = output if type(output) is Tensor else next(iter(floats_in(output)), None)
        if type(values) is not Tensor or not floats_in(values):
            return
        is_new = id(call.module) not in self._sampled_models and len(self._sampled_models) < MAX_CALLS
        is_due = self._output_due or is_new
        is_free = values.is_cpu and self._is_synchronous
        if not (is_free or ((is_due or self._every_step) and self._may_read(values))):
            return
        with self.run.working():
            peak = values.detach().max()
            reading = (lambda wait: [peak.item()]) if is_free else run.backend.read([peak])
            self._unread_output, self._output_due = (reading, call), False
            if is_new:
                self._sampled_models.add(id(call.module))
            self._read_output(wait=is_new or self._every_step)

    def _tick(self) -> None:
        self._read_output(wait=False)
        self._output_due = self._unread_output is None

    def _read_output(self, wait: bool) -> None:
        if self._unread_output and (values := self._unread_output[0](wait)) is not None:
            call, self._unread_output = self._unread_output[1], None
            if not values[0] < math.inf and not self._seen:
                headline = f"The output of {naming.Names(self.run, call.module).label(call.module)} holds "
                self._explain(
                    "output", headline + f"{_word(values[0])}.", lambda: explain_forward(self.run, call)
                )

    def _may_read(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor and not tensor.is_meta and not self.run.backend.busy_capturing()

    def _backward(self, call: BackwardCall) -> None:
        loss = self.run.unscaled_loss if self.run.unscaled_loss is not None else call.outputs[0]
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            return
        self._passes += 1
        if self._is_synchronous and loss.is_cpu and type(loss) is Tensor:
            self._judge_loss(loss, loss.item())
        elif (self._every_step or self._passes <= WARM_UP) and self._may_read(loss):
            with self.run.working():
                values = self.run.backend.read([loss.detach()])(True)
            self._judge_loss(loss, values[0] if values else 0.0)
        else:
            self._losses.append(loss)
            if self.run.plan.loss_scale == "off":
                self._start_reading(loss)

    def _start_reading(self, loss: Tensor) -> None:
        """The device has often finished the forward pass by the time of the update, which can then know."""
        now, last = time.perf_counter(), self._last_pass
        self._last_pass, self._unread_loss = now, None
        if now - last > WORTH_A_READING and not self._seen and self._may_read(loss):
            with self.run.working():
                self._unread_loss = self.run.backend.read([loss.detach()]), loss
            if self._poll not in self.run.events.update:
                self.run.events.update.append(self._poll)

    def _poll(self, optimizer: Any) -> None:
        unread, self._unread_loss = self._unread_loss, None
        if unread is not None and (values := unread[0](False)) is not None:
            self._judge_loss(unread[1], values[0])

    def _judge_loss(self, loss: Tensor, value: float) -> None:
        if math.isfinite(value):
            self._last_loss = value
            if self._passes == 1:
                self._first_loss = value
        elif not self._seen or set(self._seen) == {"gradient"}:
            headline = f"The loss was {_word(value)} at step {self._finished + 1}."
            self._explain("loss", headline, lambda: self._explain_loss(loss))

    def _explain_loss(self, loss: Tensor) -> Fault:
        faults = (explain_forward(self.run, call) for call in list(self._calls))
        return next(filter(None, faults), None) or explain_outside(
            self.run, list(self._calls), loss, naming.users_line()
        )

    def _overflow(self) -> None:
        if self._seen:
            return
        for loss in list(self._losses):
            self._judge_loss(loss, loss.item())
        self._losses.clear()
        # Above 1 the scale itself may be the cause, and it is on its way down.
        if not self._seen and (self.run.loss_scale or math.inf) <= 1:
            self._gradient_failed()

    def _update(self, optimizer: Any) -> None:
        run = self.run
        if not self._every_step and (self._finished > WARM_UP or run.plan.device != "cpu"):
            run.events.update.discard(self._update)
        elif run.plan.dtype != "float16" and not self._seen and has_non_finite_gradient(optimizer):
            self._gradient_failed()

    def _update_done(self, optimizer: Any, skipped: bool) -> None:
        if skipped and not self._seen and self.run.loss_scale is None:  # not by amp_nb's scaler
            self._overflow()
            if not self._seen and "own-scaler" not in self.run.findings:
                self._gradient_failed()

    def _gradient_failed(self) -> None:
        def explain() -> Fault:
            faults = (explain_backward(self.run, call) for call in reversed(list(self._calls)))
            advice = "Check any root, norm, power or log in the loss at zero."
            outside = Fault(UNKNOWN, "The loss itself is finite.", advice, worth_tracing=True)
            return next(filter(None, faults), outside)

        self._explain("gradient", f"The gradients were not finite at step {self._finished + 1}.", explain)

    def _step(self, kind: str, count: int) -> None:
        if kind == "update" or (kind == "backward" and count > 1):  # after the first pass an update may come
            self._finished = count
            self._calls.clear()
            self._losses.clear()
        elif kind == "backward":
            self.run.events.forward.append(self._first_pass_was_a_step)

    def _first_pass_was_a_step(self, *_: Any) -> None:
        self._finished = max(self._finished, 1)
        self.run.events.forward.discard(self._first_pass_was_a_step)

    def _late_loss(self, step: int, value: float) -> None:
        if math.isfinite(value):
            if step == 1:
                self._first_loss = value
        elif not self._seen:
            self._seen["loss"] = step
            fault = Fault(UNKNOWN, "The batch and the weights of that step are gone.", DEBUG_ADVICE)
            if self.run.plan.device != "xla" and (names := bad_variables(self.run)):
                fault.cause += f" The variable {names[0]} holds NaN or inf, so check the data first."
            self._record("loss", f"The loss was first {_word(value)} at step {step}.", fault)

    def _explain(self, what: str, headline: str, explain: Callable[[], Fault | None]) -> None:
        self._seen[what] = self.run.steps if what == "output" else self._finished + 1
        try:
            if threading.get_ident() != self._thread:
                raise CannotReplay("it ran on another thread")
            with self.run.working():
                self._name_users_lines()
                fault = explain()
        except Exception as error:  # the objects are the user's, and explaining must not fail the cell
            cause = f"The batch could not be replayed, because {str(error).partition(chr(10))[0][:160]}."
            fault = Fault(UNKNOWN, cause, "Run the cell in fp32 to see whether precision is the cause.")
        if fault is None:
            fault = Fault(
                UNKNOWN, "A replay of that batch was clean.", "Check its input, and run it in fp32."
            )
        if abs(self._last_loss) > DIVERGED * max(abs(self._first_loss), 1) and what != "output":
            grown = f"from {naming.number(self._first_loss)} to {naming.number(self._last_loss)}"
            fault.cause += f" The loss had already grown {grown}, so training was diverging."
            fault.advice, fault.cures = "Lower the learning rate, or clip the gradients.", []
        elif fault.worth_tracing and self._next_step is None and self.run.plan.device != "xla":
            self._next_step = NextStep(self.run, lambda origin: self._traced(what, origin))
        self._record(what, headline, fault)

    def _name_users_lines(self) -> None:
        """A framework may have made the call, and then the user's line is the one that is running now."""
        for call in self._calls:
            if call.line is None or not naming.is_users(call.line[0]):
                call.line = naming.users_line()

    def _traced(self, what: str, origin: Origin) -> None:
        headline, earlier = self._faults[what]
        if better := refine(self.run, earlier, origin):
            self._record(what, headline, better)

    def _record(self, what: str, headline: str, fault: Fault) -> None:
        run = self.run
        self._faults[what] = headline, fault
        for code in CODES.values():
            run.findings.withdraw(code)
        rows = []
        for kind, (title, each) in self._faults.items():
            # An output that is NaN in fp32 too may be one that the cell expects, such as padding.
            is_minor = kind == "output" and each.verdict == NOT_PRECISION
            add = run.findings.note if is_minor else run.findings.warn
            add(CODES[each.verdict], f"{title} {each.cause} {each.advice}", kind)
            words = {"headline": title, "cause": each.cause, "advice": each.advice, "cures": each.cures}
            rows.append(
                {"what": kind, "step": self._seen.get(kind), "verdict": each.verdict, **words, **each.facts}
            )
        run.details["why"] = {"faults": rows}


def _word(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)
