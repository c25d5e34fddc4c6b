"""When one run may be called faster than another."""

import math

from amp_nb.spec.report import Report

MIN_TIMED_STEPS = 5
SINGLE_RUN_MARGIN = 1.10  # two runs of the same code, one after the other, can differ by this much


def speedup(baseline: Report, run: Report) -> float | None:
    if not (baseline.timed_steps and run.timed_steps and baseline.step_ms and run.step_ms):
        return None
    return baseline.step_ms / run.step_ms


def within_noise(baseline: Report, run: Report) -> bool:
    """For one run of each: a difference needs enough steps, and must exceed a margin and both runs' spreads."""
    ratio = speedup(baseline, run)
    if ratio is None or not baseline.step_ms_quartiles or not run.step_ms_quartiles:
        return True
    if min(baseline.timed_steps, run.timed_steps) < MIN_TIMED_STEPS:
        return ratio > 1 / 3
    spread = math.prod(
        high / max(low, 1e-9) for low, high in (baseline.step_ms_quartiles, run.step_ms_quartiles)
    )
    return max(ratio, 1 / ratio) < max(SINGLE_RUN_MARGIN, spread)
