"""Says when so many steps are skipped that the model cannot learn."""

import math
import time
from collections import deque

from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall
from amp_nb.core.context import Context, Part
from amp_nb.spec.advice import wider_range
from amp_nb.spec.request import format_scale

# A GradScaler needs up to 16 skips to come down from its usual first scale to 1.
WINDOW, MANY = 50, 17
FEW = 5  # in a row: too many once they have taken PATIENCE seconds, or the whole run
PATIENCE = 5.0
COLLAPSE = 2.0**8


def can_skip(run: Context) -> bool:
    """Whether anything skips an overflowed step. A GradScaler has shown itself by the first update."""
    return run.plan.dtype == "float16" or run.uses_own_scaler


class SkippedSteps(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._skipped: deque[int] = deque(maxlen=WINDOW)
        self._total = self._in_a_row = 0
        self._streak_start = self._highest_scale = 0.0
        self._has_optimizer = self._passed_once = self._has_warned = False
        run.events.backward_done.listen(self._first_pass)
        run.events.overflow.listen(self._overflow)
        run.events.update_done.listen(self._update_done)

    def _first_pass(self, _: BackwardCall) -> None:
        self._passed_once = True  # until now, run.steps counted forward passes
        self.run.events.backward_done.discard(self._first_pass)

    def _overflow(self, late: bool) -> None:
        # With a hand-written update, the backward pass is the step.
        if not self._has_optimizer:
            self._skip(self.run.steps + 1 if self._passed_once else 1)

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        if not self._has_optimizer:
            self._has_optimizer, self._total = True, 0
            self._skipped.clear()
            if not can_skip(self.run):
                self.run.events.update_done.discard(self._update_done)
        if skipped:
            self._skip(self.run.steps)

    def _skip(self, step: int) -> None:
        skipped = self._skipped
        if skipped and skipped[-1] == step:
            return
        if not skipped or skipped[-1] != step - 1:
            self._in_a_row, self._streak_start = 0, time.perf_counter()
        skipped.append(step)
        self._total, self._in_a_row = self._total + 1, self._in_a_row + 1
        recent = sum(each > step - WINDOW for each in skipped)
        slow_streak = self._in_a_row >= FEW and time.perf_counter() - self._streak_start > PATIENCE
        if recent >= MANY or (slow_streak and self.run.fault_explained):
            self._warn(step)
        self._check_scale()

    def _warn(self, steps: int) -> None:
        self._has_warned = True
        self.run.findings.warn(
            "many-skipped-steps",
            f"{self._total:,} of {steps:,} steps were skipped because their gradients were not finite, so "
            f"the model learns little or nothing. {self._cure()}",
        )

    def _cure(self) -> str:
        if self.run.fault_explained:
            return "Run %amp why to see the cause and its cure."
        wider = wider_range(self.run.plan.runtime)
        if isinstance(self.run.plan.loss_scale, float):
            return f"Use --loss-scale dynamic instead of a fixed scale, or use {wider}."
        if self.run.debug:
            return f"Use {wider}."
        return f"Use {wider}, or run the cell under %%amp debug to find the layer."

    def _check_scale(self) -> None:
        scale = self.run.loss_scale
        if scale is None:
            return
        self._highest_scale = max(self._highest_scale, scale)
        if scale < 1 and self._total >= FEW and self._highest_scale / scale >= COLLAPSE:
            self.run.findings.warn(
                "scale-collapsed",
                f"The loss scale fell from {format_scale(self._highest_scale)} to "
                f"2**{round(math.log2(scale))}, because gradients are huge or not finite at any scale. "
                + self._cure(),
            )

    def conclude(self, error: BaseException | None) -> None:
        steps = self.run.steps
        if not self._has_warned and not (steps >= FEW and self._total >= steps):
            return
        self._warn(steps)
