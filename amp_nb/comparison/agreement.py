"""Whether a run kept the baseline's results, and what that claim rests on. No tensors here."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from amp_nb.spec.findings import Finding
from amp_nb.spec.report import Report

LOSS_TOLERANCE = 0.1
# Training magnifies rounding, so a metric after it may move further than that of an evaluation.
METRIC_TOLERANCE = {"training": 0.1, "evaluation": 0.02}
OUTPUT_TOLERANCE, FP8_OUTPUT_TOLERANCE = 0.1, 0.3
MIN_MATCHING_SHARE, NEAR_TIES = 0.9, 2
FAULTS = ("overflow", "non-finite", "not-precision", "precision-lost", "weights-not-moving")


@dataclass(frozen=True)
class Agreement:
    checked: tuple[str, ...] = ()  # of outputs, loss and metric, those that were compared and are close
    objection: str | None = None

    @property
    def agrees(self) -> bool | None:
        return False if self.objection else True if self.checked else None

    def __str__(self) -> str:
        if self.objection:
            return self.objection
        if not self.checked:
            return "its results were not compared"
        *others, last = self.checked
        listed = f"{', '.join(others)} and {last}" if others else last
        return f"its {listed} {'agree' if others or last == 'model outputs' else 'agrees'}"


def baseline_name(baseline: Report) -> str:
    """What `%%amp fp32` really ran: a cell may bring 16-bit weights or an autocast of its own."""
    return "fp32" if baseline.precision == "fp32" else f"the unchanged {baseline.precision} cell"


def agreement(baseline: Report, run: Report) -> Agreement:
    if "error" in (baseline.status, run.status):
        return Agreement()
    name = baseline_name(baseline)
    gaps = _gaps(baseline, run)
    differs = {"model outputs": "differ"}
    objections = (
        f"its {what} {differs.get(what, 'differs')} from {name}'s ({gap})"
        for what, gap in gaps.items()
        if gap
    )
    checked = tuple(what for what in ("model outputs", "loss", "metric") if gaps[what] == "")
    return Agreement(checked, _fault(baseline, run) or next(objections, None))


def needs_a_control(baseline: Report, run: Report) -> bool:
    """Before a difference is blamed on a run's settings, fp32 must be seen to agree with itself."""
    both_ran = "error" not in (baseline.status, run.status)
    return both_ran and "unrepeatable" not in baseline.details and any(_gaps(baseline, run).values())


def controlled(baseline: Report, again: Report) -> Report:
    """The baseline, marked with whatever came out differently when it ran a second time."""
    unrepeatable = [what for what, gap in _gaps(baseline, again).items() if gap]
    findings = baseline.findings
    if unrepeatable:
        message = (
            f"Two runs in fp32 differ in their {' and '.join(unrepeatable)}, so no other run is judged by that. "
            "Seed the cell's random generators, and make its iterators inside the cell."
        )
        findings += (Finding("not-repeatable", message),)
    return replace(baseline, findings=findings, details={**baseline.details, "unrepeatable": unrepeatable})


def _gaps(baseline: Report, run: Report) -> dict[str, str | None]:
    """Each is None if it was not compared, empty if it is close, and else says how far apart the two are."""
    gaps = {
        "metric": _metric_gap(baseline, run),
        "model outputs": _output_gap(run),
        "loss": _loss_gap(baseline, run),
    }
    return {**gaps, **dict.fromkeys(baseline.details.get("unrepeatable", ()))}


def _fault(baseline: Report, run: Report) -> str | None:
    if run.skipped_steps * 2 > run.steps:
        return f"it skipped {run.skipped_steps} of {run.steps} steps"
    new = {each.code for each in run.warnings} - {each.code for each in baseline.warnings}
    if fault := next((code for code in FAULTS if code in new), None):
        return f"it got the warning {fault}"
    if run.check.status == "failed":
        return "it failed its check against fp32"
    theirs = dict(baseline.losses)
    # A step that overflowed and was then cured is lost, and the run goes on.
    cured = {step for cure in run.cures for step in (cure.step, cure.step + 1)} & set(run.skipped_at)
    bad = (step for step, loss in run.losses if not math.isfinite(loss) and step not in cured)
    return "its loss is not finite" if any(math.isfinite(theirs.get(step, 0)) for step in bad) else None


def _loss_gap(baseline: Report, run: Report) -> str | None:
    theirs = dict(baseline.losses)
    pairs = [(theirs.get(step, math.nan), loss) for step, loss in run.losses]
    pairs = [pair for pair in pairs if all(map(math.isfinite, pair))]
    if not pairs:
        return None
    late = pairs[len(pairs) // 2 :]
    expected, got = (statistics.fmean(each) for each in zip(*late, strict=True))
    fall = abs(pairs[0][0] - expected)
    # Dropout draws differently in another layout, which scatters single losses but not their mean.
    differences = [loss - reference for reference, loss in late]
    scatter = 2 * statistics.stdev(differences) / math.sqrt(len(late)) if len(late) > 2 else 0
    tolerance = LOSS_TOLERANCE * (abs(expected) + fall / 4)
    is_close = abs(got - expected) <= tolerance + min(scatter, tolerance)
    return "" if is_close else f"{got:.4g} against {expected:.4g}, over the later steps"


def _metric_gap(baseline: Report, run: Report) -> str | None:
    if baseline.metric is None or run.metric is None or baseline.steps != run.steps:
        return None
    if math.isnan(baseline.metric):
        return None
    tolerance = METRIC_TOLERANCE[baseline.step_kind or "evaluation"]
    is_close = math.isclose(run.metric, baseline.metric, rel_tol=tolerance)
    return "" if is_close else f"{run.metric:.4g} against {baseline.metric:.4g}"


def _output_gap(run: Report) -> str | None:
    found: Mapping[str, Any] | None = run.details.get("outputs")
    if not found:
        return None
    if not math.isfinite(found["distance"]):
        return "they are not finite, or have another shape"
    tolerance = FP8_OUTPUT_TOLERANCE if run.precision == "fp8" else OUTPUT_TOLERANCE
    if found["trains"] and run.check.status in ("passed", "cured"):
        # An untrained deep net magnifies any rounding, and the check has found no more than that.
        tolerance = max(tolerance, 3 * (run.check.distance or 0))
    matches, choices = found["matches"], found["choices"]
    if found["distance"] > tolerance:
        gap = f"by {found['distance']:.0%} of their spread"
    elif not found["trains"] and matches < min(MIN_MATCHING_SHARE * choices, choices - NEAR_TIES):
        gap = f"{found['choice']}: {matches} of {choices} are the same"
    elif found["parted_at"] and matches < MIN_MATCHING_SHARE * choices:
        return None  # a near tie made it generate other text, too early to tell
    else:
        return ""
    return None if found["is_random"] else gap  # another dropout mask would explain any gap
