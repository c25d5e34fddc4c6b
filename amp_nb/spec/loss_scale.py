"""The loss scale and the rules that move it. No tensors here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from amp_nb.spec.errors import AmpError
from amp_nb.spec.report import check_version
from amp_nb.spec.stored import Damaged, revived

STATE_VERSION = 1
MIN_SCALE, MAX_SCALE = 2.0**-14, 2.0**32
USUAL_SCALE = 2.0**16
CAUTIOUS_SCALE = 2.0**8  # for a first pass that cannot be rehearsed
TARGET_PEAK = 2.0**11  # 32 times below fp16's limit, since early gradients often grow
FAINT_PEAK = 2.0**-6  # with the largest gradient this small, most others underflow
STRIDE = 16.0
ANY_PASS = "*"
# A GradScaler's scale may lie outside our own limits, but like ours it has to fit in fp32.
_SMALLEST_FP32, _LARGEST_FP32 = 2.0**-126, 2.0**127

# Runs the pass at a scale, and returns its largest scaled gradient: not finite if it overflowed.
Rehearsal = Callable[[float], float]


def _clamped(scale: float) -> float:
    return min(max(scale, MIN_SCALE), MAX_SCALE)


def scale_for(scale: float, peak: float) -> float:
    """The best scale for a pass whose largest gradient, at `scale`, was `peak`."""
    if peak == 0:
        return _clamped(max(scale * STRIDE**2, USUAL_SCALE))
    ideal = scale * 2.0 ** min(math.floor(math.log2(TARGET_PEAK) - math.log2(peak)), 64)
    faint = peak / scale * USUAL_SCALE < FAINT_PEAK
    return _clamped(ideal / STRIDE if faint else min(ideal, USUAL_SCALE))


def _highest_clean(rehearse: Rehearsal, scale: float) -> tuple[float, float]:
    peak = rehearse(scale)
    while not math.isfinite(peak) and scale > MIN_SCALE:
        scale = _clamped(scale / STRIDE)
        peak = rehearse(scale)
    return scale, peak


@dataclass
class LossScale:
    value: float = CAUTIOUS_SCALE
    dynamic: bool = True
    known: bool = False  # whether the value rests on real gradients
    clean_passes: int = 0
    checked: set[str] = field(default_factory=set)  # the kinds of backward pass rehearsed so far
    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5

    def calibrate(self, rehearse: Rehearsal) -> None:
        """Set the scale from rehearsals. One that is known moves only if it is plainly wrong."""
        start = self.value if self.known else USUAL_SCALE
        scale, peak = _highest_clean(rehearse, start)
        if not math.isfinite(peak):
            return  # no scale helps, so the scale is not at fault
        if scale < start:
            self.value = _clamped(min(scale_for(scale, peak), scale / 2))
        elif peak < FAINT_PEAK and not self.checked:
            self.value = self._raised(rehearse, scale, peak)
        elif not self.known:
            self.value = min(scale_for(scale, peak), scale)
        self.known = True

    @staticmethod
    def _raised(rehearse: Rehearsal, scale: float, peak: float) -> float:
        higher = scale
        while peak == 0 and higher < MAX_SCALE:
            higher = scale_for(higher, peak)
            peak = rehearse(higher)
        if peak == 0 or not math.isfinite(peak):
            return scale
        wanted = scale_for(higher, peak)
        # Only the leaves were measured, and a gradient on the way to them may be far larger.
        clean, _ = _highest_clean(rehearse, wanted * STRIDE)
        return _clamped(max(min(wanted, clean / STRIDE), scale))

    def succeeded(self, used: float, peak: float | None = None) -> None:
        """A pass was clean. Until the scale is known, `peak` is its largest scaled gradient."""
        if not self.dynamic:
            return
        if not self.known and peak is not None:
            self.value = min(scale_for(used, peak), used * STRIDE**2)
            self.known = (peak > 0 and self.value < used * STRIDE**2) or self.value >= USUAL_SCALE
            return
        self.clean_passes += 1
        if self.clean_passes >= self.growth_interval:
            self.value, self.clean_passes = _clamped(self.value * self.growth_factor), 0

    def overflowed(self, used: float) -> None:
        if self.dynamic:
            factor = self.backoff_factor if self.known else 1 / STRIDE
            self.value, self.clean_passes = _clamped(min(self.value, used * factor)), 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": STATE_VERSION,
            "scale": self.value,
            "known": self.known,
            "clean_passes": self.clean_passes,
            "checked": sorted(self.checked),
            "growth_interval": self.growth_interval,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
        }


_STORED = [key for key in LossScale().state_dict() if key != "format_version"]


def no_scale_state() -> dict[str, Any]:
    return {"format_version": STATE_VERSION, "scale": None}


def from_state(state: object) -> LossScale | None:
    """The scale in our own state or a GradScaler's; None if that run scaled nothing."""
    if isinstance(state, Mapping) and not state:
        return None  # a disabled GradScaler's
    if isinstance(state, Mapping) and "_growth_tracker" in state:
        extra = {"known": True, "clean_passes": state["_growth_tracker"], "checked": [ANY_PASS]}
        state = {**state, **extra, "format_version": STATE_VERSION}
    check_version(state, "loss-scale state", STATE_VERSION)
    assert isinstance(state, Mapping)
    if state.get("scale", 0) is None:
        return None
    if absent := [key for key in _STORED if key not in state]:
        raise _damaged(f"it has no {absent[0]!r}")
    try:
        value = revived(float, _as_number(state["scale"]), "scale")
        scale = revived(LossScale, {**{key: _as_number(state[key]) for key in _STORED}, "value": value}, "")
    except Damaged as fault:
        raise _damaged(str(fault)) from None
    if not _SMALLEST_FP32 <= scale.value <= _LARGEST_FP32:
        raise _damaged(f"its scale of {scale.value:g} is not a positive number that fp32 can hold")
    if not 0 < scale.backoff_factor < 1 <= scale.growth_factor <= MAX_SCALE:
        raise _damaged("its growth_factor or backoff_factor is out of range")
    if scale.growth_interval < 1:
        raise _damaged("its growth_interval is 0")
    return scale


def _as_number(value: Any) -> object:
    """Some checkpoint formats turn every number into a tensor or an array."""
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value


def _damaged(why: str) -> AmpError:
    return AmpError(
        f"This loss-scale state is damaged: {why}. Leave it out, and the scale is calibrated anew."
    )
