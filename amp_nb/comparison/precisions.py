"""`%%amp compare`: one run of each precision."""

import math
from collections.abc import Callable, Container, Sequence

from amp_nb.comparison import verdicts
from amp_nb.comparison.trials import Trials
from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.spec.significance import MIN_TIMED_STEPS, speedup, within_noise

Progress = Callable[[Sequence[Report], str], None]


def suited_precisions(runtime: Runtime) -> list[str]:
    """The native ones. Where there is none, bf16 shows what 16 bits would cost."""
    return list(runtime.native) or list(runtime.emulated[:1])


def not_run(request: Request, runtime: Runtime, why: str) -> Report:
    label = request.arguments()
    return Report(request.precision, runtime.device, label, request.precision, status="error", error=why)


def compare_precisions(trials: Trials, requests: Sequence[Request], progress: Progress) -> Comparison:
    """The first request is fp32's."""
    runs: list[Report] = []
    for request in requests:
        progress(runs, request.arguments())
        if trials.seconds_left <= 0 and runs:
            runs.append(not_run(request, trials.runtime, "Not run: the budget was spent. Raise --budget."))
        else:
            runs.append(trials.run(request, trials.seconds_left / (len(requests) - len(runs))))
    # The machine's load may have changed between two runs, so a gain is claimed only if it repeats.
    unconfirmed: set[str] = set()
    while True:
        result = judge(runs, trials.steps, unconfirmed)
        winner = next((each for each in requests[1:] if each.arguments() == result.best), None)
        if winner is None or trials.seconds_left <= 0:
            return result
        progress(runs, f"{result.best} again, to confirm it")
        again = [trials.run(request, trials.seconds_left / 2) for request in (winner, requests[0])]
        if min(each.timed_steps for each in again) < MIN_TIMED_STEPS or verdicts.wins_round(
            again[1], again[0]
        ):
            return result
        unconfirmed.add(winner.arguments())


def judge(runs: Sequence[Report], steps: int, unconfirmed: Container[str] = ()) -> Comparison:
    baseline, rows, clauses = runs[0], [], []
    best, best_ratio = None if baseline.status == "error" else baseline.label, 1.0
    for run in runs:
        is_rival = run is not baseline and "error" not in (run.status, baseline.status)
        ratio = speedup(baseline, run) if is_rival else None
        noise = is_rival and (run.label in unconfirmed or within_noise(baseline, run))
        objection = verdicts.objection(baseline, run) if is_rival else None
        cut = run.steps < min(steps, max(each.steps for each in runs))
        doubt = "its gain did not repeat in a second run" if run.label in unconfirmed else None
        remarks = [objection, doubt, f"the budget ended it after {run.steps} steps" if cut else None]
        rows.append(verdicts.annotated(run, ratio, noise, remarks))
        if run.status == "error":
            clauses.append(f"{run.label} failed")
        elif objection:
            clauses.append(f"{run.label} is ruled out, as {objection}")
        elif is_rival and run.emulated:
            clauses.append(f"{run.label} keeps the results, and its time says nothing of real hardware")
        elif is_rival:
            clauses.append(f"{run.label} {verdicts.how_it_compares(ratio, noise)}")
            if ratio and not noise and ratio > best_ratio:
                best, best_ratio = run.label, ratio
    if best is None:
        verdict = f"fp32 itself failed, so there is nothing to compare with: {baseline.error}"
    elif any(not math.isfinite(loss) for _, loss in baseline.losses):
        verdict = "The loss is not finite even in fp32. Run the cell under %%amp fp32 to find out why."
    elif not baseline.steps:
        verdict = (
            "No step was seen. Use compare on the cell that runs the loop, with no amp_nb.amp(...) inside it."
        )
    elif best == baseline.label:
        verdict = f"Keep {best}: {'; '.join(clauses) or 'nothing else was run'}."
    else:
        verdict = f"Use {best}, {verdicts.agreement(baseline)}: {'; '.join(clauses)}."
    return Comparison(tuple(rows), best, verdict)
