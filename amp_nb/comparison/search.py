"""`%%amp tune`: tries one change at a time, and keeps it only if it wins every round of a duel."""

import math
from collections.abc import Iterator, Mapping, Sequence

from amp_nb.comparison import verdicts
from amp_nb.comparison.precisions import Progress
from amp_nb.comparison.trials import LOSER_RATIO, Trials
from amp_nb.spec.plan import speed_options
from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request
from amp_nb.spec.significance import MIN_TIMED_STEPS, speedup, within_noise

CLAIM_MARGIN = 1.04


class Search:
    def __init__(self, trials: Trials, progress: Progress) -> None:
        self._trials, self._progress = trials, progress
        self._rounds: dict[Request, list[Report]] = {}
        self._remarks: dict[Request, str] = {}
        self._out_of_time = False

    def tune(self, baseline: Request, precisions: Sequence[str], with_compile: bool) -> Comparison:
        reference = self._run(baseline)
        best = baseline
        if reference.status != "error" and reference.timed_steps >= MIN_TIMED_STEPS:
            for change in self._changes(baseline, precisions, with_compile):
                candidate = best.updated(**change)
                if self._duel(best, candidate, reference):
                    best = candidate
        # The duels chose the winner, so their figures flatter it. The claim rests on new rounds.
        ratios = self._confirm(baseline, best) if best != baseline else []
        return self._result(baseline, best, ratios)

    def _changes(
        self, baseline: Request, precisions: Sequence[str], with_compile: bool
    ) -> Iterator[Mapping[str, object]]:
        trials = self._trials
        applies = {"channels_last": trials.saw_convolution, "cudnn_benchmark": trials.saw_convolution}
        applies["fused"] = trials.saw_fusable
        options = [each for each in speed_options(trials.runtime) if applies.get(each, True)]
        options = [each for each in options if not getattr(baseline, each)]
        # The options come first: a precision should have to beat the best fp32, and not the plain one.
        yield from ({option: True} for option in options)
        yield from ({"precision": precision} for precision in precisions)
        if with_compile and trials.runtime.device != "xla":
            yield {"compile": True}

    def _run(self, request: Request, rival: Report | None = None) -> Report:
        self._progress(self._rows(), request.arguments())
        share = self._trials.seconds_left / (1 if request.compile else 6)
        report = self._trials.run(request, share, None if request.compile or not rival else rival.step_ms)
        self._rounds.setdefault(request, []).append(report)
        return report

    def _has_time(self, reserve: int) -> bool:
        trials = [runs[-1].seconds for request, runs in self._rounds.items() if not request.compile]
        self._out_of_time |= self._trials.seconds_left < reserve * min(trials)
        return self._trials.seconds_left >= reserve * min(trials)

    def _duel(self, holder: Request, candidate: Request, reference: Report) -> bool:
        for round_number in range(verdicts.ROUNDS):
            if not self._has_time(reserve=2):
                if round_number:
                    self._remarks[candidate] = "the budget ended its rounds"
                return False
            rival = self._rounds[holder][-1] if round_number == 0 else self._run(holder)
            run = self._run(candidate, rival)
            if objection := verdicts.objection(reference, run):
                self._remarks[candidate] = f"rejected: {objection}"
                return False
            if not verdicts.wins_round(rival, run) and not self._wins_rerun(
                holder, candidate, run, round_number
            ):
                early = run.steps < reference.steps and (speedup(rival, run) or 1) < 1 / LOSER_RATIO
                self._remarks[candidate] = "dropped early as clearly slower" if early else "no clear gain"
                return False
        return True

    def _wins_rerun(self, holder: Request, candidate: Request, lost: Report, round_number: int) -> bool:
        """One disturbed round should not bury a good setting, so a candidate gets one round again."""
        had_one = len(self._rounds[candidate]) > round_number + 1
        if had_one or lost.steps < self._rounds[holder][-1].steps or not self._has_time(reserve=4):
            return False
        return verdicts.wins_round(self._run(holder), self._run(candidate))

    def _confirm(self, baseline: Request, best: Request) -> list[float]:
        ratios: list[float] = []
        while len(ratios) < verdicts.ROUNDS and self._has_time(reserve=2):
            ratios.append(speedup(self._run(baseline), self._run(best)) or 0.0)
        return ratios

    def _rows(self) -> list[Report]:
        return [verdicts.pooled(rounds) for rounds in self._rounds.values()]

    def _result(self, baseline: Request, best: Request, ratios: list[float]) -> Comparison:
        pooled = dict(zip(self._rounds, self._rows(), strict=True))
        reference = pooled[baseline]
        if best != baseline and not ratios:  # no time was left to confirm it
            single = not within_noise(reference, pooled[best])
            ratios = [speedup(reference, pooled[best]) or 0.0] if single else []
        ratio = sorted(ratios)[(len(ratios) - 1) // 2] if ratios else 0.0
        if best != baseline and not (ratios and min(ratios) > 1 and ratio > CLAIM_MARGIN):
            self._remarks[best], best = "its gain did not repeat", baseline
        rows = []
        for request, run in pooled.items():
            if request == best != baseline:
                rows.append(verdicts.annotated(run, ratio, False, [self._repayment(best, pooled)]))
            else:
                noise = request != baseline and within_noise(reference, run)
                remarks = [self._remarks.get(request), self._repayment(request, pooled)]
                rows.append(verdicts.annotated(run, speedup(reference, run), noise, remarks))
        label = None if reference.status == "error" else best.arguments()
        return Comparison(tuple(rows), label, self._verdict(reference, pooled, best, ratio), "tune")

    def _verdict(self, reference: Report, pooled: dict[Request, Report], best: Request, ratio: float) -> str:
        if reference.status == "error":
            return f"fp32 itself failed, so there is nothing to tune: {reference.error}"
        if reference.timed_steps < MIN_TIMED_STEPS:
            cure = "Lengthen the loop, or raise --steps or --budget."
            return f"Only {reference.steps} steps ran, too few to time. {cure}"
        rest = " The budget ended the search early." if self._out_of_time else ""
        if best.arguments() == reference.label:
            return (
                f"Keep {reference.label}: nothing else was faster beyond noise, with the same results.{rest}"
            )
        repayment = self._repayment(best, pooled)
        gain = f"{best.arguments()} is {ratio:.2f}× as fast as fp32, {verdicts.agreement(reference)}"
        return f"{gain}{f'; {repayment}' if repayment else ''}.{rest}"

    def _repayment(self, request: Request, pooled: dict[Request, Report]) -> str | None:
        """How many steps it takes to win back the time spent compiling."""
        plain = request.updated(compile=False)
        if (
            not request.compile
            or plain not in pooled
            or not pooled[request].step_ms
            or not pooled[plain].step_ms
        ):
            return None
        saved = ((pooled[plain].step_ms or 0) - (pooled[request].step_ms or 0)) / 1000
        first = self._rounds[request][0]
        cost = max(first.seconds - first.steps * (first.step_ms or 0) / 1000, 0)
        if saved <= 0:
            return f"compiling took {cost:.1f} s, and no number of steps repays it"
        return f"compiling took {cost:.1f} s, which {math.ceil(cost / saved):,} steps repay"
