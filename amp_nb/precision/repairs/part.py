"""Turns the op repairs on for a run, and lists those that fired."""

from contextlib import ExitStack
from typing import Any

from amp_nb.compat.features import Feature, usable
from amp_nb.core.context import Context, Part
from amp_nb.precision.repairs import hint_for, repaired
from amp_nb.spec.advice import wider_range
from amp_nb.spec.report import Repair


class OpRepairs(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._fired: dict[tuple[str, str], None] = {}
        is_on = run.plan.autocast and usable(Feature.OP_REPAIRS, run.findings)
        self._repaired = repaired(run.plan.device, run.dtype, self._record) if is_on else None

    def install(self, stack: ExitStack) -> None:
        if self._repaired is not None:
            stack.enter_context(self._repaired)

    def _record(self, op: str, what: str) -> None:
        self._fired[op, what] = None

    def conclude(self, error: BaseException | None) -> None:
        plan = self.run.plan
        if (
            error is not None
            and plan.autocast
            and (hint := hint_for(error, plan.precision, wider_range(plan.runtime)))
        ):
            self.run.findings.warn("error-hint", hint)

    def frame(self) -> dict[str, Any]:
        return {"repairs": tuple(Repair(*each) for each in list(self._fired))}
