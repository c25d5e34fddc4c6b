"""Checks one batch of one model against fp32, with as few passes as the verdict needs."""

import math
import re
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.naming import running_modules
from amp_nb.diagnose.check.outputs import CURED_RATIO, Agreement, Judge, Symptom, are_finite
from amp_nb.diagnose.check.passes import SPARE_BYTES_IF_SLICEABLE, SPARE_SHARE, Pass, Passes
from amp_nb.diagnose.check.replay_modes import AsItRuns, InFp32, RoundedProducts
from amp_nb.state.containers import short_name
from amp_nb.state.rollback import CannotRollBack

SEED_SIZE = 2.0**-10  # of the made-up output gradients: far from both ends of fp16's range
HIDDEN_VARIATION = 0.3
LEAST_SLICED_ROWS = 32
FEW_VALUES = 64  # the floor's distance on so few values is partly luck
# The real call may get past such an error, through a hook that casts or an op repair.
_ABOUT_TYPES = re.compile(r"type|Half|BFloat16")


class NotFiniteInFp32(Exception):
    """The batch is at fault, or the weights are, and no precision would help."""


class Examination:
    def __init__(self, passes: Passes, with_backward: bool) -> None:
        self._passes, self._with_backward = passes, with_backward and passes.is_training
        self.rows: tuple[int, int] | None = None  # how many of how many, if only a slice was compared
        self.overflowing: list[nn.Module] = []  # the layers whose own products come near fp16's limit
        self._fp32_gradient: float | None = None  # the largest, measured only if it is needed
        mode = passes.mode(AsItRuns)
        try:
            low = passes.forward(mode, SEED_SIZE if self._with_backward else None)
        except (RuntimeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error) or _ABOUT_TYPES.search(str(error)):
                raise
            self._examine_error(type(error))
            return
        # A slice might not show a fault that is already plain, and curing that is worth some memory.
        looks_sound = low.largest_gradient not in (0, math.inf) and are_finite(low.outputs)
        if looks_sound and not self._fits_in_fp32(mode, low):
            self._take_a_slice()
            low = replace(passes.forward(passes.mode(AsItRuns)), largest_gradient=low.largest_gradient)
        exact = passes.forward(passes.mode(InFp32))
        if not exact.outputs:
            raise CannotRollBack("it returns no tensor")
        self._judge = Judge(exact.outputs, passes.dtype, passes.is_training)
        self.agreement = self._compare_with_floors(low, exact)
        if not self.agreement.is_finite_in_fp32:
            raise NotFiniteInFp32
        self._watches_input = _hides_variation(mode)
        symptom = self.agreement.symptom or self._gradient_symptom(low) or self._input_symptom(mode)
        self.agreement = replace(self.agreement, symptom=symptom)

    def _examine_error(self, kind: type[Exception]) -> None:
        """The model refused its own values, as a Cholesky factorisation may. If fp32 raises too, so does this."""
        passes = self._passes
        exact = passes.forward(passes.mode(InFp32))
        if not are_finite(exact.outputs):
            raise NotFiniteInFp32
        self._judge, self._watches_input = Judge(exact.outputs, passes.dtype, passes.is_training), False
        with suppress(kind):
            self._judge.floors.append(passes.forward(self._floor_mode()).outputs)
        text = f"it raised {kind.__name__} in {short_name(passes.dtype)}, and not in fp32"
        self.agreement = Agreement(Symptom("error", text))

    def _floor_mode(self) -> RoundedProducts:
        mode = self._passes.mode(RoundedProducts)
        if self._passes.dtype is torch.float16:
            mode.on_overflow = self._note_overflow
        return mode

    def is_cured(self) -> bool:
        """Replay with the cure that is being tried. It has to do clearly better than just pass."""
        mode = self._passes.mode(AsItRuns)
        try:
            low = self._passes.forward(mode, SEED_SIZE if self._with_backward else None)
        except (RuntimeError, ValueError, AssertionError):  # such as fp32 values in a kernel for 16 bits
            return False
        agreement = self._judge.compare(low.outputs, CURED_RATIO)
        if agreement.symptom or self._gradient_symptom(low) or self._input_symptom(mode):
            return False
        self.agreement = agreement  # a search ends on the last cure that worked
        return True

    def _fits_in_fp32(self, mode: AsItRuns, low: Pass) -> bool:
        """An fp32 pass without a graph takes up to twice what a 16-bit pass without one does."""
        without_graph = (
            min(mode.peak_bytes, 4 * mode.largest_bytes) if self._with_backward else mode.peak_bytes
        )
        spare, rows = self._passes.spare_bytes, self._passes.rows
        # With one output for each row, a slice shows what the batch would. A sum over the batch would shrink.
        if rows >= LEAST_SLICED_ROWS and all(each.shape[:1] == (rows,) for each in low.outputs):
            spare = max(int(SPARE_SHARE * self._passes.weight_bytes), SPARE_BYTES_IF_SLICEABLE)
        return 2 * without_graph <= mode.peak_bytes * (1 + SPARE_SHARE) + spare

    def _take_a_slice(self) -> None:
        rows = self._passes.rows
        if rows < 2:
            raise CannotRollBack("fp32 would raise the peak memory, and a batch of one cannot be sliced")
        self.rows = max(rows // 4, 1), rows
        self._passes.take_rows(self.rows[0])

    def _compare_with_floors(self, low: Pass, exact: Pass) -> Agreement:
        """Most models are so close to fp32 that no floor is needed to clear them."""
        agreement = self._judge.compare(low.outputs)
        draws_differently = not low.random_state.equals(exact.random_state)
        is_luck = any(
            each.values.numel() < FEW_VALUES or not each.values.is_floating_point() for each in exact.outputs
        )
        for attempt in range(3 if is_luck else 2 if draws_differently else 1):
            if agreement.symptom is None or not agreement.is_finite_in_fp32:
                break
            mode = self._floor_mode()
            mode.jitter = attempt
            floor = self._passes.forward(mode, reseed=attempt * draws_differently)
            self._judge.floors.append(floor.outputs)
            agreement = self._judge.compare(low.outputs)
        return agreement

    def _note_overflow(self) -> None:
        layer = running_modules()[-1]
        if layer not in self.overflowing:
            self.overflowing.append(layer)

    def _gradient_symptom(self, low: Pass) -> Symptom | None:
        peak = low.largest_gradient
        if peak is None or 0 < peak < math.inf:
            return None
        if self._fp32_gradient is None:
            self._fp32_gradient = (
                self._passes.forward(self._passes.mode(InFp32), SEED_SIZE).largest_gradient or 0.0
            )
        if not 0 < self._fp32_gradient < math.inf:
            return None
        # The loss scale would bring large or small gradients into range. Only what is left then is a fault.
        factor = 2.0**10 if peak == 0 else min(2.0**-8, 2.0**-4 / self._fp32_gradient)
        again = self._passes.forward(self._passes.mode(AsItRuns), SEED_SIZE * factor).largest_gradient
        if again != peak:
            return None
        state = "all zero" if peak == 0 else "not finite"
        text = f"its gradients were {state} in {short_name(self._passes.dtype)}, and sound in fp32"
        return Symptom("gradients", text)

    def _input_symptom(self, mode: AsItRuns) -> Symptom | None:
        if not (self._watches_input and _hides_variation(mode)):
            return None
        name = short_name(self._passes.dtype)
        return Symptom("input", f"an input varies so little around a large value that {name} rounds it away")


def _hides_variation(mode: AsItRuns) -> bool:
    return mode.hidden_variation is not None and mode.hidden_variation.item() > HIDDEN_VARIATION
