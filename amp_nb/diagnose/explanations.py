"""Turns the first non-finite loss, gradient and output of a run, and its error, into findings and `%amp why` data."""

import math
import re
from dataclasses import replace

from torch import nn

from amp_nb.core.context import Context
from amp_nb.core.naming import Names
from amp_nb.diagnose.divergence import Divergence
from amp_nb.diagnose.fault import CODES, NOT_PRECISION, UNKNOWN, Fault

_NAMES_16_BITS = re.compile(
    r"Half\b|HalfTensor|BFloat16|(?<![a-z])b?float16|half.precision|to autocast|FP16 grad"
)
# A clash with one of these, or between two devices, is there in fp32 too.
_NAMES_ANOTHER_CAUSE = re.compile(
    r"\b([Dd]ouble|float64|[Ll]ong|int64|Int|Byte|uint8|Bool)|device|XLA|cuda\.|CPU\w+Type"
)


def word(value: float) -> str:
    return "NaN" if math.isnan(value) else str(value)


class Explanations:
    def __init__(self, run: Context) -> None:
        self._run = run
        self._faults: dict[str, tuple[int, str, Fault]] = {}  # by what failed: step, headline and fault
        self._hint: tuple[str, str] | None = None  # an error's text, and what a replay has shown about it
        self._cured_from = 0

    @property
    def has_cause(self) -> bool:
        """Whether training's failure has been explained. What fails after that is a consequence."""
        return any(what != "output" and each[2].verdict != UNKNOWN for what, each in self._faults.items())

    def record(self, what: str, step: int, event: str, fault: Fault) -> None:
        is_no_better = what in self._faults and fault.verdict == UNKNOWN
        if self.has_cause or is_no_better or step < self._cured_from:
            return
        if evidence := self._run.shared(Divergence).evidence():
            cause = f"This is not precision: training was diverging. {evidence}."
            fault = Fault(
                NOT_PRECISION, cause, "Lower the learning rate, or clip the gradients.", fault.facts
            )
        fault = replace(fault, remedies=())  # which would keep the model alive
        self._faults.pop("gradient", None)
        if "output" in self._faults and self._faults["output"][0] == step - 1:  # it is that output's loss
            del self._faults["output"]
        self._faults[what] = step, f"{event} at step {step}.", fault
        self._publish()

    def record_output(self, module: nn.Module, value: str, fault: Fault) -> None:
        if not self._faults:
            headline = f"The output of {Names(self._run, module).label(module)} holds {value}."
            self._faults["output"] = self._run.steps, headline, replace(fault, remedies=())
            self._publish()

    def forget_cured(self, step: int) -> None:
        """A fault that is still there will come again, and be explained."""
        self._cured_from = step
        self._faults = {what: each for what, each in self._faults.items() if each[2].verdict == NOT_PRECISION}
        self._publish()

    def forget_unexplained_gradients(self) -> None:
        """A step has gone through, so a lower loss scale was all that they needed."""
        if "gradient" in self._faults and self._faults["gradient"][2].verdict == UNKNOWN:
            del self._faults["gradient"]
            self._publish()

    def hint_at(self, error: Exception, fault: Fault) -> None:
        if fault.verdict != NOT_PRECISION:
            self._hint = str(error), f"{fault.cause.replace('It raised', 'The model raised')} {fault.advice}"

    def conclude(self, error: BaseException | None) -> None:
        run, text = self._run, str(error)
        if not isinstance(error, Exception) or not run.plan.autocast:
            return
        if self._hint is not None and self._hint[0] == text:
            run.findings.warn("error-hint", self._hint[1])
        elif _NAMES_16_BITS.search(text) and not _NAMES_ANOTHER_CAUSE.search(text):
            other = run.plan.policy.compute if run.plan.casts_weights else "fp32"
            way = f"in {other}" if run.plan.request.heal else "without --no-heal"
            message = f"This error names a 16-bit dtype. Run the cell {way} to see whether that is the cause."
            run.findings.warn("error-hint", message)

    def _publish(self) -> None:
        findings, details = self._run.findings, self._run.details
        for code in CODES.values():
            findings.withdraw(code)
        rows = []
        for kind, (step, headline, fault) in self._faults.items():
            # An output that is NaN in fp32 too may be one that the cell expects, such as padding.
            add = findings.note if kind == "output" and fault.verdict == NOT_PRECISION else findings.warn
            add(CODES[fault.verdict], f"{headline} {fault.cause} {fault.advice}", kind)
            words = {"headline": headline, "cause": fault.cause, "advice": fault.advice, "cures": fault.cures}
            rows.append({"what": kind, "step": step, "verdict": fault.verdict, **words, **fault.facts})
        details["why"] = {"faults": rows}
        if not rows:
            del details["why"]
