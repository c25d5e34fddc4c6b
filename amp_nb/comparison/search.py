"""`%%amp tune`: tries one change at a time, and keeps it only if it wins every round against the best so far."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from amp_nb.comparison import verdicts
from amp_nb.comparison.agreement import Agreement, agreement, baseline_name, controlled, needs_a_control
from amp_nb.comparison.candidates import memory_savers, speed_changes, waits_for_data, worker_counts
from amp_nb.comparison.precisions import Progress
from amp_nb.comparison.trials import LOSER_RATIO, Trials
from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request
from amp_nb.spec.significance import MIN_TIMED_STEPS, speedup, within_noise
from amp_nb.views import units

CLAIM_MARGIN = 1.04
Change = Mapping[str, object]


class Search:
    def __init__(self, trials: Trials, progress: Progress, memory: int | None = None) -> None:
        self._trials, self._progress, self._memory = trials, progress, memory
        self._rounds: dict[Request, list[Report]] = {}
        self._first_seconds: dict[Request, float] = {}  # how long its first trial took, beyond its steps
        self._remarks: dict[Request, str] = {}
        self._untried: list[str] = []
        self._reference: Report | None = None  # the first fp32 trial that ran; results are compared with its

    def tune(
        self,
        baseline: Request,
        precisions: Sequence[str],
        with_compile: bool,
        slow_but_small: Sequence[str] = (),
    ) -> Comparison:
        """`slow_but_small` are further precisions, which are tried only if fp32 does not fit."""
        first = self._run(baseline)
        if first.status == "error" and not verdicts.ran_out_of_memory(first):
            return self._result(
                None, f"fp32 itself failed, so there is nothing to tune: {verdicts.failure(first)}"
            )
        if self._memory and first.status != "error" and first.memory_bytes is None:
            return self._result(None, "No memory figure could be taken for this cell. Leave out --memory.")
        if misfit := self._misfit(first):
            self._remarks[baseline] = misfit
        fitting = self._lines_that_fit(baseline, [*precisions, *slow_but_small]) if misfit else [baseline]
        if not fitting:
            return self._result(None, self._nothing_fits())
        start = best = fitting[0]
        steps = self._rounds[start][0]
        if steps.timed_steps < MIN_TIMED_STEPS:
            fits = f"{steps.label} fits. " if misfit else ""
            cure = "Lengthen the loop, or raise --steps or --budget."
            return self._result(start, f"{fits}Only {steps.steps} steps ran, too few to time. {cure}")
        for candidate in fitting[1:]:
            best = candidate if self._duel(best, candidate) else best
        changes = speed_changes(self._trials, start, steps, () if misfit else precisions, with_compile)
        best = self._improved(best, changes)
        return self._concluded(baseline, start, best)

    def _improved(self, best: Request, changes: Iterator[Change]) -> Request:
        for change in changes:
            candidate = best.updated(**change)
            if candidate not in self._rounds and self._duel(best, candidate):
                best = candidate
        return best

    def _run(self, request: Request, rival: Report | None = None) -> Report:
        trials = self._trials
        self._progress(
            self._rows(), f"{trials.label(request)} ({max(trials.seconds_left, 0):.0f} s of the budget left)"
        )
        share = trials.seconds_left / (1 if request.compile else 6)
        report = trials.run(request, share, None if request.compile or not rival else rival.step_ms)
        self._rounds.setdefault(request, []).append(report)
        self._first_seconds.setdefault(request, report.seconds - report.steps * (report.step_ms or 0) / 1000)
        if self._reference is None and request.precision == "fp32" and report.status != "error":
            self._reference = report
        return report

    def _has_time(self, trial_count: int) -> bool:
        return self._trials.seconds_left > trial_count * self._trials.shortest_seconds

    def _misfit(self, run: Report) -> str | None:
        if verdicts.ran_out_of_memory(run):
            return "it ran out of memory"
        if any(cure.option == "--recompute" for cure in run.cures):
            return "it ran out of memory, and went on only by recomputing"
        if self._memory and run.status != "error" and run.memory_bytes is None:
            return "its memory could not be measured"
        if self._memory and (run.memory_bytes or 0) > self._memory:
            return f"it does not fit in {units.size(self._memory)}"
        return None

    def _is_acceptable(self, request: Request, run: Report) -> bool:
        if self._reference and needs_a_control(self._reference, run) and self._has_time(1):
            fp32 = next(each for each in self._rounds if self._trials.label(each) == self._reference.label)
            self._reference = controlled(self._reference, self._run(fp32))
        # Where fp32 could not run, an empty report stands for it, so that a run's own faults still count.
        reference = self._reference or Report("fp32", run.device)
        objection = self._misfit(run) or verdicts.objection(reference, run)
        if objection:
            self._remarks[request] = f"rejected: {objection}"
        return not objection

    def _lines_that_fit(self, baseline: Request, precisions: Sequence[str]) -> list[Request]:
        fitting: list[Request] = []
        for ladders in memory_savers(baseline, precisions):
            for ladder in ladders:
                for request in (each for each in ladder if each not in self._rounds):
                    if not self._has_time(1):
                        self._untried.append(self._trials.label(request))
                    elif self._is_acceptable(request, run := self._run(request)):
                        fitting.append(request)
                        break
                    elif not self._misfit(run):
                        break  # saving more memory would not mend its results
            if fitting:
                break
        return sorted(fitting, key=lambda request: self._rounds[request][0].step_ms or math.inf)

    def _duel(self, holder: Request, candidate: Request) -> bool:
        ratios: list[float] = []
        lost = 0
        # A round takes two trials. Two more are kept in hand to confirm a gain that was already found.
        needed = 2 if holder == next(iter(self._rounds)) else 4
        # One disturbed round should not bury a good setting, so a candidate may lose once.
        while len(ratios) - lost < verdicts.ROUNDS:
            if not self._has_time(needed):
                if candidate in self._rounds:
                    self._remarks[candidate] = "the budget ended its rounds"
                else:
                    self._untried.append(self._trials.label(candidate))
                return False
            rival = self._run(holder) if ratios else self._rounds[holder][-1]
            run = self._run(candidate, rival)
            if not self._is_acceptable(candidate, run):
                return False
            ratios.append(speedup(rival, run) or 0.0)
            lost += not verdicts.wins_round(rival, run)
            if run.steps < rival.steps and 0 < ratios[-1] < 1 / LOSER_RATIO:
                self._remarks[candidate] = f"dropped early, as clearly slower than {rival.label}"
                return False
            if lost > 1:
                won = len(ratios) - lost
                self._remarks[candidate] = (
                    f"no clear gain: it beat {rival.label} in {won} of {len(ratios)} rounds"
                )
                return False
        self._remarks[candidate] = f"it beat {rival.label} in {verdicts.ROUNDS} of {len(ratios)} rounds"
        return True

    def _confirmed_gain(self, anchor: Request, best: Request) -> float | None:
        """The rounds that chose the winner flatter it, so the claim, and the two rows, rest on new rounds."""
        rounds: list[tuple[Report, Report]] = []
        while len(rounds) < verdicts.ROUNDS and self._has_time(2):
            rounds.append((self._run(anchor), self._run(best)))
        rounds = [pair for pair in rounds if min(run.timed_steps for run in pair) >= MIN_TIMED_STEPS]
        if rounds:
            for request, runs in zip((anchor, best), zip(*rounds, strict=True), strict=True):
                earlier = self._rounds[request][0]
                self._rounds[request] = (
                    [*runs] if max(run.steps for run in runs) >= earlier.steps else [earlier, *runs]
                )
        rows = [verdicts.pooled(self._rounds[request]) for request in (anchor, best)]
        ratio, outcomes = speedup(*rows), {(speedup(*pair) or 0.0) > 1 for pair in rounds}
        steady = len(outcomes) == 1 if rounds else not within_noise(*rows)
        return ratio if ratio and steady and max(ratio, 1 / ratio) > CLAIM_MARGIN else None

    def _concluded(self, baseline: Request, start: Request, best: Request) -> Comparison:
        first = self._rounds[baseline][0]
        comparable = best != baseline and first.status != "error" and first.timed_steps >= MIN_TIMED_STEPS
        ratio = self._confirmed_gain(baseline, best) if comparable else None
        if best != start == baseline and (ratio or 0) < 1:
            self._remarks[best], best, ratio = "its gain did not repeat", baseline, None
        name = baseline_name(first)
        if best == baseline and len(self._rounds) == 1 and self._untried:
            return self._result(None, "No winner, as the budget ended first.")
        winner = verdicts.pooled(self._rounds[best])
        peak = f" fits in {units.size(self._memory)} (it took {units.size(winner.memory_bytes)})"
        fits = peak if self._memory else " fits in memory" if start != baseline else ""
        if best == baseline:
            opening = f"Keep {first.label if name == 'fp32' else name}{f', which{fits}' if fits else ''}."
            if len(self._rounds) == 1:
                return self._result(best, f"{opening} No other setting suits this cell on this device.")
            return self._result(best, f"{opening} No other line was clearly faster and kept the results.")
        speed = f" {verdicts.how_it_compares(ratio or 1, ratio is None, name)}" if comparable else ""
        claims = " and".join(filter(None, [fits, speed]))
        sentences = [
            f"{winner.label}{claims}, and {self._agreement(winner)}",
            self._repayment(best),
            self._more_workers(best),
        ]
        return self._result(best, " ".join(f"{each}." for each in sentences if each), ratio)

    def _agreement(self, run: Report) -> Agreement:
        is_other = self._reference is not None and self._reference.label != run.label
        return agreement(self._reference, run) if self._reference and is_other else Agreement()

    def _nothing_fits(self) -> str:
        runs = [each for each in self._rows() if each.status != "error" and each.memory_bytes]
        limit = units.size(self._memory) if self._memory else "memory"
        text = f"No line that was tried fits in {limit} and keeps the results."
        if runs:
            least = min(runs, key=lambda run: run.memory_bytes or 0)
            text += f" The smallest, {least.label}, took {units.size(least.memory_bytes)}."
        return f"{text} Use a smaller batch, and accumulate gradients over several batches."

    def _rows(self, best: Request | None = None, ratio: float | None = None) -> list[Report]:
        """Only the winner gets a speed-up: no other line was timed in turns with the baseline."""
        rows: list[Report] = []
        for request, rounds in self._rounds.items():
            run = verdicts.pooled(rounds)
            if self._reference and run.label == self._reference.label:
                run = replace(run, findings=self._reference.findings)
            is_timed = bool(rows) and min(rows[0].timed_steps, run.timed_steps) >= MIN_TIMED_STEPS
            is_winner = request == best and is_timed and rows[0].status != "error"
            remarks = [None if request == best else self._remarks.get(request), self._repayment(request)]
            figure = (ratio or 1.0) if is_winner else None
            rows.append(
                verdicts.annotated(
                    run, self._agreement(run).agrees, figure, is_winner and ratio is None, remarks
                )
            )
        return rows

    def _result(self, best: Request | None, verdict: str, ratio: float | None = None) -> Comparison:
        if self._untried:
            verdict += f" The budget left no time for {', '.join(self._untried[:3])}"
            verdict += f"{' and others' if len(self._untried) > 3 else ''}. Raise --budget."
        rows = verdicts.with_baseline_agreeing(self._rows(best, ratio))
        return Comparison(rows, self._trials.label(best) if best else None, verdict, "tune")

    def _more_workers(self, best: Request) -> str | None:
        most = max(worker_counts(self._trials.steps))
        if best.workers != most or not waits_for_data(self._rounds[best][-1]):
            return None
        return f"It still waits for data: with --steps {10 * most}, tune also tries {2 * most} workers"

    def _repayment(self, request: Request) -> str | None:
        """How many steps it takes to win back the time spent compiling."""
        plain = request.updated(compile=False)
        if not request.compile or plain not in self._rounds:
            return None
        eager, compiled = (verdicts.pooled(self._rounds[each]).step_ms for each in (plain, request))
        if not eager or not compiled:
            return None
        cost, saved = max(self._first_seconds[request], 0), (eager - compiled) / 1000
        if saved <= 0:
            return f"Compiling took {cost:.1f} s, and no number of steps repays it"
        return f"Compiling took {cost:.1f} s, which {math.ceil(cost / saved):,} steps repay"
