"""`%%amp compare`: one run of each precision."""

import math
from collections.abc import Callable, Container, Sequence

from amp_nb.comparison import verdicts
from amp_nb.comparison.agreement import agreement, baseline_name, controlled, needs_a_control
from amp_nb.comparison.trials import Trials
from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.spec.significance import MIN_TIMED_STEPS, speedup, within_noise

# Gets the rows so far, and what is about to run.
Progress = Callable[[Sequence[Report], str], None]
NOT_RUN = "Not run: the budget was spent. Raise --budget."


def suited_precisions(runtime: Runtime) -> list[str]:
    """The native ones. Where there is none, bf16 shows what 16 bits would cost."""
    return list(runtime.native) or list(runtime.emulated[:1])


def compare_precisions(trials: Trials, requests: Sequence[Request], progress: Progress) -> Comparison:
    """The first request is fp32's."""
    runs: list[Report] = []
    for request in requests:
        label = trials.label(request)
        progress(
            judge(runs, trials.steps).runs if runs else (), f"{label} ({len(runs) + 1} of {len(requests)})"
        )
        if trials.seconds_left <= 0 and runs:
            device, precision = trials.runtime.device, request.precision
            runs.append(Report(precision, device, label, precision, status="error", error=NOT_RUN))
        else:
            runs.append(trials.run(request, trials.seconds_left / (len(requests) - len(runs))))
    if trials.seconds_left > 0 and any(needs_a_control(runs[0], run) for run in runs[1:]):
        progress(
            judge(runs, trials.steps).runs, f"{runs[0].label} again, to see whether its own results repeat"
        )
        runs[0] = controlled(runs[0], trials.run(requests[0], trials.seconds_left / 2))
    # The machine's load may have changed between two runs, so a gain is claimed only if it repeats.
    unconfirmed: set[str] = set()
    while True:
        result = judge(runs, trials.steps, unconfirmed)
        winner = next((each for each in requests[1:] if trials.label(each) == result.best), None)
        if winner is None or runs[0].status == "error" or trials.seconds_left <= 0:
            return result
        progress(result.runs, f"{result.best} again, to confirm it")
        again, baseline = (trials.run(request, trials.seconds_left / 2) for request in (winner, requests[0]))
        if min(again.timed_steps, baseline.timed_steps) < MIN_TIMED_STEPS or verdicts.wins_round(
            baseline, again
        ):
            return result
        unconfirmed.add(trials.label(winner))


def judge(runs: Sequence[Report], steps: int, unconfirmed: Container[str] = ()) -> Comparison:
    baseline = runs[0]
    longest = min(steps, max(each.steps for each in runs))
    rows, clauses, gains = [], [], {}
    for run in runs:
        is_rival = run is not baseline and "error" not in (run.status, baseline.status)
        ratio = speedup(baseline, run) if is_rival else None
        noise = is_rival and (run.label in unconfirmed or within_noise(baseline, run))
        objection = verdicts.objection(baseline, run) if is_rival else None
        remarks = [
            objection,
            "its gain did not repeat in a second run" if run.label in unconfirmed else None,
            f"it ended after {run.steps} steps" if run.steps < longest else None,
        ]
        agrees = agreement(baseline, run).agrees if is_rival else None
        rows.append(verdicts.annotated(run, agrees, ratio, noise, remarks))
        if run is not baseline:
            clauses.append(f"{run.label} {_clause(baseline, run, objection, ratio, noise)}.")
        if ratio and ratio > 1 and not (noise or objection or run.emulated):
            gains[run.label] = ratio
    best, opening = _choice(runs, gains)
    return Comparison(verdicts.with_baseline_agreeing(rows), best, " ".join([opening, *clauses]))


def _clause(baseline: Report, run: Report, objection: str | None, ratio: float | None, noise: bool) -> str:
    if run.status == "error":
        return "was not run" if run.error == NOT_RUN else "failed"
    if baseline.status == "error":
        return "ran, and its results were not compared"
    if objection:
        return f"is ruled out, as {objection}"
    if run.emulated:
        return f"was only emulated, so its time says nothing of real hardware; {agreement(baseline, run)}"
    return (
        f"{verdicts.how_it_compares(ratio, noise, baseline_name(baseline))}, and {agreement(baseline, run)}"
    )


def _choice(runs: Sequence[Report], gains: dict[str, float]) -> tuple[str | None, str]:
    """The label of the best run, if there is one, and the verdict's first sentence."""
    baseline, rivals = runs[0], runs[1:]
    if verdicts.ran_out_of_memory(baseline):
        return None, "The cell ran out of memory in fp32. %%amp tune looks for a line that fits."
    if baseline.status == "error":
        return None, f"fp32 itself failed, so there is nothing to compare with: {verdicts.failure(baseline)}."
    name = baseline_name(baseline)
    if any(not math.isfinite(loss) for _, loss in baseline.losses):
        return baseline.label, f"The loss is not finite even in {name}. Run it under %%amp fp32 to see why."
    if gains:
        best = max(gains, key=gains.__getitem__)
        return best, f"Use {best}."
    if any(run.error == NOT_RUN for run in rivals):
        return None, "No winner, as the budget ended first. Raise --budget."
    if not baseline.steps:
        return None, (
            "No step was seen, so nothing was timed. For times, use compare on the cell that runs the loop, "
            "with no amp_nb.amp(...) inside it."
        )
    if not rivals:
        return baseline.label, f"Only {name} was run."
    if all(run.emulated and not verdicts.objection(baseline, run) for run in rivals):
        return None, "This compares results, and not speed."
    return baseline.label, f"Keep {baseline.label if name == 'fp32' else name}."
