"""The rules for calling a run faster or ruling it out, and the row that says so. No tensors here."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from amp_nb.comparison.agreement import agreement
from amp_nb.spec.policy import POLICIES
from amp_nb.spec.report import Report
from amp_nb.spec.significance import MIN_TIMED_STEPS, speedup

ROUND_MARGIN = 1.02
ROUNDS = 3


def wins_round(rival: Report, run: Report) -> bool:
    enough = min(rival.timed_steps, run.timed_steps) >= MIN_TIMED_STEPS
    return enough and (speedup(rival, run) or 0) > ROUND_MARGIN


def with_step_times(run: Report, times: Sequence[float]) -> Report:
    if len(times) < 2:
        return run
    low, median, high = statistics.quantiles(times, method="inclusive")
    return replace(run, step_ms=median, step_ms_quartiles=(low, high))


def pooled(rounds: Sequence[Report]) -> Report:
    """Several trials of one line as one report: the longest, with the step times of all."""
    longest = max(rounds, key=lambda run: (run.status == "error", run.steps))
    if len(rounds) < 2:
        return longest
    times = [milliseconds for run in rounds for _, milliseconds in run.step_times]
    peak = max((run.memory_bytes for run in rounds if run.memory_bytes is not None), default=None)
    timed = sum(run.timed_steps for run in rounds)
    return replace(with_step_times(longest, times), timed_steps=timed, memory_bytes=peak)


def over_bursts(run: Report, workers: int) -> Report:
    """Workers deliver their batches together, so most steps wait for none and the median flatters them.

    Each step's time becomes the mean over one such burst. The batches loaded during the warm-up are left out.
    """
    after_prefetch = [point for point in run.step_times if point[0] > 2 * workers]
    points = after_prefetch if len(after_prefetch) > workers + 1 else run.step_times
    width = min(workers, len(points) - 1)
    if width < 2:
        return run
    means = tuple(
        (points[end - 1][0], statistics.fmean(each for _, each in points[end - width : end]))
        for end in range(width, len(points) + 1)
    )
    return replace(with_step_times(run, [each for _, each in means]), step_times=means)


def objection(baseline: Report, run: Report) -> str | None:
    """Why this run cannot stand in for the baseline."""
    if run.status == "error":
        return "it failed"
    if found := agreement(baseline, run).objection:
        return found
    asked = run.label.split()[0]
    if asked in POLICIES and asked not in ("fp32", run.precision) and run.precision == baseline.precision:
        return f"nothing in it ran in {asked}"
    return "nothing in it ran in fp8" if asked == "fp8" != run.precision else None


def annotated(
    run: Report, agrees: bool | None, ratio: float | None, noise: bool, remarks: Iterable[str | None]
) -> Report:
    """The run as a row of the table."""
    remark = " ".join(f"{each[0].upper()}{each[1:]}." for each in remarks if each)
    verdict = {"speedup": ratio, "within_noise": noise, "remark": remark}
    return replace(run, agrees=agrees, details={**run.details, "compare": verdict})


def with_baseline_agreeing(rows: Sequence[Report]) -> tuple[Report, ...]:
    """The baseline agrees with itself, provided that it has any results that others were compared with."""
    was_compared = any(row.agrees is not None for row in rows[1:]) and rows[0].status != "error"
    return (replace(rows[0], agrees=True if was_compared else None), *rows[1:])


def how_it_compares(ratio: float | None, noise: bool, name: str) -> str:
    if ratio is None:
        return "ran too few steps to be timed"
    if noise:
        return f"is within noise of {name}"
    return f"is {ratio:.2f}× as fast as {name}" if ratio > 1 else f"takes {1 / ratio:.2f}× as long as {name}"


def failure(run: Report) -> str:
    line = run.details.get("failure", {}).get("line")
    return f"{run.error}{f' (line {line})' if line else ''}"


def ran_out_of_memory(run: Report) -> bool:
    return bool(run.details.get("failure", {}).get("out_of_memory"))
