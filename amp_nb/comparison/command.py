"""Carries out one compare or tune: what is run, what the user sees meanwhile, and what is recorded."""

from collections.abc import Sequence
from dataclasses import replace

from amp_nb import views
from amp_nb.comparison.precisions import compare_precisions, suited_precisions
from amp_nb.comparison.search import Search
from amp_nb.comparison.trials import Limits, Trials, Work
from amp_nb.compat.interrupts import CleanUpStack, StopGuard
from amp_nb.compat.stack import drop_own_frames
from amp_nb.session.history import STATE
from amp_nb.session.output import Output, in_notebook
from amp_nb.session.runner import plan_for
from amp_nb.spec.findings import Finding, Findings
from amp_nb.spec.options import Command
from amp_nb.spec.plan import make_plan
from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime

STEPS = 20
BUDGET_SECONDS = {"compare": 120.0, "tune": 300.0}
# tune starts with these off, whatever the kernel's default is.
_SEARCHED = ("tf32", "channels_last", "fused", "cudnn_benchmark", "compile")
# A trial's guess at a line that fits, where tune has tried the lines.
_ANSWERED_BY_TUNE = ("out-of-memory", "memory-released")
_EMULATE_DROPPED = (
    "tune measures speed, of which --emulate says nothing, so it was left out. "
    "To preview the results of other hardware, use %%amp compare --emulate."
)


class _Audience:
    """The card that fills up as the trials run, or with --quiet only the warnings."""

    def __init__(self, command: Command, quiet: bool) -> None:
        self.findings = Findings()
        self.so_far = Comparison((), None, "", str(command.verb), command.metric)
        self._quiet, self._output = quiet, Output()
        self._warned: set[Finding] = set()
        self._running, self._steps = "", command.steps or STEPS

    def progress(self, rows: Sequence[Report], running: str) -> None:
        self.so_far = replace(self.so_far, runs=tuple(rows), findings=tuple(self.findings))
        self._running = running
        self.show_step(0)

    def show_step(self, step: int) -> None:
        if in_notebook() and not self._quiet:
            status = f"Running {self._running}: {min(step, self._steps)} of {self._steps} steps done ..."
            self._output.show(views.comparison(replace(self.so_far, verdict=status)))
        else:
            self._warn(self.so_far)

    def finish(self, result: Comparison) -> Comparison:
        findings = (*self.findings, *_findings_of_runs(result))
        result = replace(result, metric=self.so_far.metric, findings=findings)
        if result.runs:
            STATE.record(result)
        if self._quiet:
            self._warn(result)
        else:
            self._output.show(views.comparison(result))
        return result

    def _warn(self, result: Comparison) -> None:
        for finding in result.findings:
            if finding.level == "warning" and finding not in self._warned:
                self._warned.add(finding)
                self._output.warn(finding.message)


def run_comparison(command: Command, work: Work) -> Comparison:
    __tracebackhide__ = True
    asked = command.request(_default_for(command))
    shared = replace(asked, quiet=False, precision="fp32")
    if command.verb == "tune":
        shared = replace(shared, compile=False, emulate=False)
    baseline = shared if command.verb == "tune" else replace(shared, emulate=False, loss_scale="dynamic")
    runtime = plan_for(baseline, work.cell).runtime
    rivals = [replace(shared, precision=each) for each in _precisions(command, runtime)]
    for request in rivals:
        make_plan(request, runtime)  # an impossible one is refused before anything runs
    budget = command.budget or BUDGET_SECONDS[str(command.verb)]
    limits = Limits(command.steps or STEPS, budget, command.memory, command.force)
    audience, stops = _Audience(command, asked.quiet), StopGuard()
    try:
        with CleanUpStack() as stack:
            stack.callback(stops.remove)
            stops.install()
            trials = Trials(stops, work, runtime, asked, limits)
            stack.callback(trials.conclude)
            audience.findings, trials.show_step = trials.findings, audience.show_step
            if command.verb == "compare":
                result = compare_precisions(trials, [baseline, *rivals], audience.progress)
            else:
                if asked.emulate:
                    trials.findings.warn("option-unused", _EMULATE_DROPPED)
                search = Search(trials, audience.progress, command.memory)
                emulated = () if command.precisions or rivals else suited_precisions(runtime)
                result = search.tune(baseline, [each.precision for each in rivals], asked.compile, emulated)
        stops.repeat_stop()
    except (KeyboardInterrupt, SystemExit) as stop:
        drop_own_frames(stop)
        lasting = any(each.code == "not-undone" for each in audience.findings)
        verdict = f"Stopped. Variables and files are as they were{', apart from what follows' * lasting}."
        audience.finish(replace(audience.so_far, verdict=verdict))
        raise
    return audience.finish(result)


def _default_for(command: Command) -> Request:
    if command.verb != "tune":
        return STATE.default
    # A default of --recompute may be what lets the cell run at all, so it stays unless memory is searched.
    searched = (*_SEARCHED, "recompute") if command.memory else _SEARCHED
    return STATE.default.updated(workers=None, **dict.fromkeys(searched, False))


def _precisions(command: Command, runtime: Runtime) -> list[str]:
    """Those that are tried beside fp32."""
    suited = suited_precisions(runtime) if command.verb == "compare" else runtime.native
    return [each for each in command.precisions or suited if each != "fp32"]


def _findings_of_runs(result: Comparison) -> list[Finding]:
    """What a plain run would have printed, once for each code, with the runs that it holds for."""
    by_code: dict[tuple[str, str], list[tuple[Report, Finding]]] = {}
    ran = [run for run in result.runs if run.steps or run.findings or run.status != "error"]
    for run in ran:
        is_minor = result.kind == "tune" and run is not result.runs[0] and run.label != result.best
        for finding in run.findings:
            is_answered = result.kind == "tune" and finding.code in _ANSWERED_BY_TUNE
            if (finding.level == "warning" or not is_minor) and not is_answered:
                # Warnings may differ in what they found, and each is kept; one note stands for its like.
                key = finding.code, finding.message if finding.level == "warning" else ""
                by_code.setdefault(key, []).append((run, finding))
    findings = Findings()
    for found in by_code.values():
        first = found[0][1]
        labels = list(dict.fromkeys(run.label for run, each in found if each.message == first.message))
        is_general = len(labels) == len(ran) or f" {labels[0].split()[0]}" in f" {first.message[:80]}"
        where = "" if is_general else f"In {labels[0]}{' and others' * (len(labels) > 1)}: "
        findings.add(replace(first, message=where + first.message), first.message)
    return list(findings)
