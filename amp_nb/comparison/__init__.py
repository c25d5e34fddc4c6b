"""Times a cell or a function under several settings, and leaves everything as it was."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from amp_nb import views
from amp_nb.comparison.precisions import compare_precisions, suited_precisions
from amp_nb.comparison.search import Search
from amp_nb.comparison.trials import Trials, Work
from amp_nb.comparison.verdicts import FAULTS
from amp_nb.session.history import STATE
from amp_nb.session.output import Output, in_notebook
from amp_nb.session.runner import plan_for
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import Command, parse_budget
from amp_nb.spec.plan import make_plan
from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import canonical_precision, positive_count
from amp_nb.state.cells import Cell, cell_of_function

STEPS = 20
BUDGET_SECONDS = {"compare": 120.0, "tune": 300.0}
_SEARCHED = ("tf32", "channels_last", "fused", "cudnn_benchmark", "compile")
_WORTH_REPEATING = (
    "model-on-cpu",
    "own-autocast",
    "own-scaler",
    "compile-failed",
    "channels-last-view",
    *FAULTS,
)
Metric = Callable[[], Any]


def compare(
    fn: Callable[[], Any],
    precisions: Iterable[Any] = (),
    *,
    steps: int = STEPS,
    budget: float | str | None = None,
    metric: Metric | None = None,
    **options: Any,
) -> Comparison:
    """Time the first `steps` steps of `fn()` in each precision, from the same state, and then put it back.

    `fn` runs the training loop, or one step of it. `metric()` gives a number to show for each run.
    `options` are those of `amp_nb.amp`, and apply to every run.
    """
    return _on_function("compare", fn, precisions, steps, budget, metric, options)


def tune(
    fn: Callable[[], Any],
    precisions: Iterable[Any] = (),
    *,
    steps: int = STEPS,
    budget: float | str | None = None,
    metric: Metric | None = None,
    **options: Any,
) -> Comparison:
    """Find the fastest settings that keep the results of `fn()`. The arguments are those of `compare`."""
    return _on_function("tune", fn, precisions, steps, budget, metric, options)


def run_command(command: Command, run: Callable[[], Any], cell: Cell, namespace: dict[str, Any]) -> None:
    expression = command.metric
    metric = None if expression is None else lambda: eval(expression, namespace)
    _run(command, Work(run, cell, namespace, metric))


def _on_function(
    verb: str, fn: Any, precisions: Any, steps: Any, budget: Any, metric: Any, options: dict[str, Any]
) -> Comparison:
    if not callable(fn) or not (metric is None or callable(metric)):
        raise AmpError(f"{verb} needs functions for fn and metric. Pass train, not train().")
    names = (
        [precisions] if isinstance(precisions, str) or not isinstance(precisions, Iterable) else precisions
    )
    command = Command(
        verb,
        tuple(dict.fromkeys(map(canonical_precision, names))),
        options,
        positive_count("steps")(steps),
        None if budget is None else parse_budget(budget),
        metric and getattr(metric, "__name__", "metric").strip("<>").replace("lambda", "metric"),
    )
    return _run(command, Work(fn, cell_of_function(fn), metric=metric))


def _run(command: Command, work: Work) -> Comparison:
    verb = str(command.verb)
    default = STATE.default.updated(**dict.fromkeys(_SEARCHED, False)) if verb == "tune" else STATE.default
    asked = command.request(default)
    shared = replace(asked, quiet=False, precision="fp32", compile=asked.compile and verb == "compare")
    baseline = replace(shared, emulate=False, loss_scale="dynamic")
    runtime = plan_for(baseline, work.cell).runtime
    suited = suited_precisions(runtime) if verb == "compare" else runtime.native
    rivals = [replace(shared, precision=each) for each in command.precisions or suited if each != "fp32"]
    for request in rivals:
        make_plan(request, runtime)  # an impossible one is refused before anything runs

    output = Output()

    def progress(runs: Sequence[Report], label: str) -> None:
        if in_notebook() and not asked.quiet:
            output.show(views.comparison(Comparison(tuple(runs), None, f"Running {label} ...", "compare")))

    trials = Trials(work, asked, command.steps or STEPS, command.budget or BUDGET_SECONDS[verb])
    try:
        if verb == "compare":
            result = compare_precisions(trials, [baseline, *rivals], progress)
        else:
            start = replace(shared, emulate=False)
            result = Search(trials, progress).tune(start, [each.precision for each in rivals], asked.compile)
    except (KeyboardInterrupt, SystemExit):
        output.show(views.comparison(Comparison((), None, "Stopped. The state is as it was.", "compare")))
        raise
    trials.snapshot.note_limits(trials.findings)
    for finding in (each for run in result.runs for each in run.findings if each.code in _WORTH_REPEATING):
        trials.findings.add(finding)
    result = replace(result, metric=command.metric, findings=tuple(trials.findings))
    STATE.record(result)
    if not asked.quiet:
        output.show(views.comparison(result))
    for finding in result.findings if asked.quiet else ():
        if finding.level == "warning":
            output.warn(finding.message)
    return result
