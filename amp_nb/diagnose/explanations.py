"""Turns the first non-finite loss, gradient and output of a run into findings and `%amp why` data."""

import math
import threading
from collections.abc import Callable
from functools import partial

from amp_nb.core.context import Context
from amp_nb.core.naming import number
from amp_nb.diagnose.fault import CODES, NOT_PRECISION, TRY_FP32, UNKNOWN, Fault
from amp_nb.diagnose.loss_faults import refine
from amp_nb.diagnose.next_step import NextStep
from amp_nb.diagnose.replay import CannotReplay
from amp_nb.diagnose.trace import Origin

DIVERGED = 100.0  # times the first loss


def word(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)


class Explanations:
    def __init__(self, run: Context) -> None:
        self._run = run
        self.thread = 0  # the cell's: a replay borrows the model's attributes
        self.training_failed = False  # what fails after that is a consequence
        self.first_loss = self.last_loss = math.nan  # of the finite ones
        self.faults: dict[str, tuple[int, str, Fault]] = {}  # by what failed: step, headline and fault
        self._next_step: NextStep | None = None

    @property
    def awaits_loss(self) -> bool:
        """A scaled pass that overflowed changed no weight, so a bad loss after it is a fault of its own."""
        skipped_only = self._run.loss_scale is not None and "loss" not in self.faults
        return not self.training_failed or (skipped_only and self.faults["gradient"][2].verdict == UNKNOWN)

    def explain(self, what: str, step: int, headline: str, examine: Callable[[], Fault | None]) -> None:
        run = self._run
        try:
            if threading.get_ident() != self.thread:
                raise CannotReplay("it ran on another thread")
            with run.working():
                fault = examine() or Fault(UNKNOWN, "A replay of that batch was clean.", TRY_FP32)
        except Exception as error:  # the objects are the user's, and explaining must not fail the cell
            reason = str(error).partition("\n")[0][:160].rstrip(".")
            fault = Fault(UNKNOWN, f"The batch could not be replayed, because {reason}.", TRY_FP32)
        if what != "output" and abs(self.last_loss) > DIVERGED * max(abs(self.first_loss), 1):
            grown = f"from {number(self.first_loss)} to {number(self.last_loss)}"
            fault.cause += f" The loss had already grown {grown}, so training was diverging."
            fault.advice, fault.cures = "Lower the learning rate, or clip the gradients.", []
        elif fault.worth_tracing and self._next_step is None and run.plan.device != "xla":
            self._next_step = NextStep(run, partial(self._traced, what))
        self.record(what, step, headline, fault)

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
        findings = self._run.findings
        self.training_failed |= what != "output"
        if what == "loss":
            self.faults.pop("gradient", None)  # only one that had no explanation
        self.faults[what] = step, headline, fault
        for code in CODES.values():
            findings.withdraw(code)
        rows = []
        for kind, (step, headline, fault) in self.faults.items():
            # An output that is NaN in fp32 too may be one that the cell expects, such as padding.
            add = findings.note if kind == "output" and fault.verdict == NOT_PRECISION else findings.warn
            add(CODES[fault.verdict], f"{headline} {fault.cause} {fault.advice}", kind)
            words = {"headline": headline, "cause": fault.cause, "advice": fault.advice, "cures": fault.cures}
            rows.append({"what": kind, "step": step, "verdict": fault.verdict, **words, **fault.facts})
        self._run.fault_explained = True
        self._run.details["why"] = {"faults": rows}
