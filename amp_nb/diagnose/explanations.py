"""Turns the first non-finite loss, gradient and output of a run into findings and `%amp why` data."""

import math
import threading
from collections.abc import Callable
from functools import partial

from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context
from amp_nb.diagnose.divergence import Divergence
from amp_nb.diagnose.fault import CODES, DEBUG_ADVICE, NOT_PRECISION, TRY_FP32, UNKNOWN, Fault
from amp_nb.diagnose.held_inputs import InputsFreed
from amp_nb.diagnose.loss_faults import refine
from amp_nb.diagnose.next_step import NextStep
from amp_nb.diagnose.trace import Origin
from amp_nb.state.rollback import CannotRollBack


def word(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)


class Explanations:
    def __init__(self, run: Context) -> None:
        self._run = run
        self.training_failed = False  # what fails after that is a consequence
        self.divergence = run.shared(Divergence)
        self.faults: dict[str, tuple[int, str, Fault]] = {}  # by what failed: step, headline and fault
        self._next_step: NextStep | None = None
        request = run.plan.request
        self._may_be_cured = request.heal and request.check and run.plan.dtype == "float16"
        self._held_until: int | None = None  # the step at which a warning is due, unless a cure comes first

    @property
    def awaits_loss(self) -> bool:
        """A scaled pass that overflowed changed no weight, so a bad loss after it is a fault of its own."""
        skipped_only = self._run.loss_scale is not None and "loss" not in self.faults
        return not self.training_failed or (skipped_only and self.faults["gradient"][2].verdict == UNKNOWN)

    def explain(self, what: str, step: int, headline: str, examine: Callable[[], Fault | None]) -> None:
        fault = self._examined(examine)
        if what != "output" and (evidence := self.divergence.evidence()):
            fault = _diverged(fault, evidence)
        elif fault.worth_tracing:
            self._trace_next_step(partial(self._traced, what))
        self.record(what, step, headline, fault)

    def explain_zero_gradients(self, step: int) -> None:
        """A division by a sum that overflowed gives zero, and so do its gradients. Nothing is ever NaN."""

        def found(origin: Origin) -> None:
            if origin.overflowed and not self.training_failed and (fault := refine(self._run, None, origin)):
                self.record("gradient", step, f"The gradients were all zero at step {step}.", fault)

        self._trace_next_step(found, any_overflow=True)

    def _examined(self, examine: Callable[[], Fault | None]) -> Fault:
        run = self._run
        try:
            if threading.get_ident() != self._run.thread:  # a replay borrows the model's attributes
                raise CannotRollBack("it ran on another thread")
            with run.working():
                return examine() or Fault(UNKNOWN, "A replay of that batch was clean.", TRY_FP32)
        except Exception as error:  # the objects are the user's, and explaining must not fail the cell
            is_full = is_out_of_memory(error)
            reason = "memory ran out" if is_full else str(error).partition("\n")[0][:160].rstrip(".")
            is_freed = isinstance(error, InputsFreed)
            return Fault(
                UNKNOWN,
                f"The batch could not be replayed, because {reason}.",
                DEBUG_ADVICE if is_freed and not run.debug else TRY_FP32,
                worth_tracing=is_freed and run.plan.dtype == "float16",  # only then are the weights sound
            )

    def _trace_next_step(self, found: Callable[[Origin], None], any_overflow: bool = False) -> None:
        if self._run.plan.device != "xla" and (self._next_step is None or self._next_step.is_over):
            self._next_step = NextStep(self._run, found, any_overflow)

    def _traced(self, what: str, origin: Origin) -> None:
        if what not in self.faults:
            return
        step, headline, earlier = self.faults[what]
        if better := refine(self._run, earlier, origin):
            self.record(what, step, headline, better)

    def pause_tracing(self) -> None:
        if self._next_step is not None:
            self._next_step.pause()

    def record(self, what: str, step: int, headline: str, fault: Fault) -> None:
        self.training_failed |= what != "output"
        if what == "loss":
            self.faults.pop("gradient", None)  # only one that had no explanation
        self.faults[what] = step, headline, fault
        self._run.fault_explained = True
        # A cure is looked for after the backward pass, or at the next forward pass.
        if self._may_be_cured and what != "output" and fault.verdict != NOT_PRECISION:
            self._held_until = self._held_until or step + 1
        else:
            self._publish()

    def publish_held(self, step: float = math.inf) -> None:
        if self._held_until is not None and step >= self._held_until:
            self._publish()

    def forget_cured(self) -> None:
        """Modules have been put into fp32. A fault that is still there will come again, and be explained."""
        if not self.faults:
            return
        self.faults = {what: each for what, each in self.faults.items() if each[2].verdict == NOT_PRECISION}
        self.training_failed = any(what != "output" for what in self.faults)
        self._run.fault_explained = bool(self.faults)
        self._publish()

    def _publish(self) -> None:
        findings, details = self._run.findings, self._run.details
        self._held_until = None
        for code in CODES.values():
            findings.withdraw(code)
        rows = []
        for kind, (step, headline, fault) in self.faults.items():
            # An output that is NaN in fp32 too may be one that the cell expects, such as padding.
            add = findings.note if kind == "output" and fault.verdict == NOT_PRECISION else findings.warn
            add(CODES[fault.verdict], f"{headline} {fault.cause} {fault.advice}", kind)
            words = {"headline": headline, "cause": fault.cause, "advice": fault.advice, "cures": fault.cures}
            rows.append({"what": kind, "step": step, "verdict": fault.verdict, **words, **fault.facts})
        details["why"] = {"faults": rows}
        if not rows:
            del details["why"]


def _diverged(fault: Fault, evidence: str) -> Fault:
    """More range would only put the failure off by a few steps, so no option is offered."""
    cause = f"This is not precision: training was diverging. {evidence}."
    return Fault(NOT_PRECISION, cause, "Lower the learning rate, or clip the gradients.", fault.facts)
