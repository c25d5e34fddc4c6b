"""The rules for calling a run faster, and for trusting its results. No tensors here."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from amp_nb.spec.report import Report
from amp_nb.spec.significance import MIN_TIMED_STEPS, speedup

ROUND_MARGIN = 1.02
ROUNDS = 3
LOSS_TOLERANCE = 0.1
FAULTS = ("overflow", "non-finite", "not-precision", "precision-lost", "weights-not-moving")


def wins_round(rival: Report, run: Report) -> bool:
    enough = min(rival.timed_steps, run.timed_steps) >= MIN_TIMED_STEPS
    return enough and (speedup(rival, run) or 0) > ROUND_MARGIN


def pooled(rounds: Sequence[Report]) -> Report:
    """Several trials of one candidate as one report: the longest, with the step times of all."""
    longest = max(rounds, key=lambda run: (run.status == "error", run.steps))
    times = [milliseconds for run in rounds for _, milliseconds in run.step_times]
    if len(rounds) < 2 or len(times) < 2:
        return longest
    low, median, high = statistics.quantiles(times, method="inclusive")
    timed = sum(run.timed_steps for run in rounds)
    return replace(longest, step_ms=median, step_ms_quartiles=(low, high), timed_steps=timed)


def objection(baseline: Report, run: Report) -> str | None:
    """Why this run's results cannot stand in for the baseline's."""
    if run.status == "error":
        return "it failed"
    if run.skipped_steps * 2 > run.steps:
        return f"it skipped {run.skipped_steps} of {run.steps} steps"
    if run.precision == "fp32" and not run.label.startswith("fp32"):
        return "nothing in it ran in 16 bits"
    faults = {each.code for each in run.warnings} - {each.code for each in baseline.warnings}
    if fault := next((code for code in FAULTS if code in faults), None):
        return f"it got the warning {fault}"
    if any(not math.isfinite(loss) for _, loss in run.losses):
        return "its loss is not finite"
    theirs = dict(baseline.losses)
    pairs = [(theirs[step], loss) for step, loss in run.losses if math.isfinite(theirs.get(step, math.nan))]
    if not pairs:
        return _metric_objection(baseline, run)
    late = pairs[len(pairs) // 2 :]
    expected, got = (statistics.fmean(each) for each in zip(*late, strict=True))
    fall = abs(pairs[0][0] - expected)
    # Dropout draws differently in another layout, which scatters single losses but not their mean.
    differences = [loss - reference for reference, loss in late]
    scatter = 2 * statistics.stdev(differences) / math.sqrt(len(late)) if len(late) > 2 else 0
    tolerance = LOSS_TOLERANCE * (abs(expected) + fall / 4)
    if abs(got - expected) > tolerance + min(scatter, tolerance):
        return f"its loss leaves fp32's ({got:.4g} against {expected:.4g}, over the later steps)"
    return None


def _metric_objection(baseline: Report, run: Report) -> str | None:
    if baseline.metric is None or run.metric is None or baseline.steps != run.steps:
        return None
    close = math.isclose(run.metric, baseline.metric, rel_tol=LOSS_TOLERANCE)
    return None if close else f"its metric leaves fp32's ({run.metric:.4g} against {baseline.metric:.4g})"


def annotated(run: Report, ratio: float | None, noise: bool, remarks: Sequence[str | None]) -> Report:
    remark = " ".join(f"{each[0].upper()}{each[1:]}." for each in remarks if each)
    return replace(
        run, details={**run.details, "compare": {"speedup": ratio, "within_noise": noise, "remark": remark}}
    )


def how_it_compares(ratio: float | None, noise: bool) -> str:
    if ratio is None:
        return "ran too few steps to be timed"
    if noise:
        return "is within noise of fp32"
    return f"is {ratio:.2f}× as fast as fp32" if ratio > 1 else f"takes {1 / ratio:.2f}× as long as fp32"


def agreement(baseline: Report) -> str:
    return "with the same loss" if baseline.losses else "with no loss to check it by"
