"""Times a cell or a function under several settings, and leaves everything as it was."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, SupportsFloat

from amp_nb.comparison.command import STEPS, run_comparison
from amp_nb.comparison.metric import Expression, Metric
from amp_nb.comparison.trials import Work
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import Command, parse_budget, parse_memory
from amp_nb.spec.report import Comparison
from amp_nb.spec.request import canonical_precision, positive_count
from amp_nb.state.cells import Cell, cell_of_function


def compare(
    fn: Callable[[], object],
    precisions: Iterable[object] = (),
    *,
    steps: int = STEPS,
    budget: float | str | None = None,
    metric: Callable[[], SupportsFloat] | None = None,
    force: bool = False,
    **options: Any,
) -> Comparison:
    """Run the first `steps` steps of `fn()` in each precision, from the same state, and then put it back.

    `fn` runs the training loop, or one step of it. `metric()` gives a number that must stay close to fp32's.
    `force` runs the trials even if `fn` can write something that cannot be put back, such as a database.
    `options` are those of `amp_nb.amp`, and apply to every run.
    """
    if "memory" in options:
        raise AmpError("memory belongs to tune. Call amp_nb.tune(fn, memory=...).")
    return _on_function(
        Command("compare", options=options, force=force), fn, precisions, steps, budget, metric
    )


def tune(
    fn: Callable[[], object],
    precisions: Iterable[object] = (),
    *,
    steps: int = STEPS,
    budget: float | str | None = None,
    metric: Callable[[], SupportsFloat] | None = None,
    memory: int | str | None = None,
    force: bool = False,
    **options: Any,
) -> Comparison:
    """Find the fastest settings that keep the results of `fn()`, and fit in `memory`: bytes, or text like "12GB".

    The other arguments are those of `compare`.
    """
    limit = None if memory is None else parse_memory(memory)
    command = Command("tune", options=options, memory=limit, force=force)
    return _on_function(command, fn, precisions, steps, budget, metric)


def run_command(command: Command, run: Callable[[], object], cell: Cell, namespace: dict[str, Any]) -> None:
    __tracebackhide__ = True
    metric = None if command.metric is None else Expression(command.metric, namespace)
    run_comparison(command, Work(run, cell, namespace, metric))


def _on_function(
    command: Command,
    fn: Callable[[], object],
    precisions: Iterable[object],
    steps: int,
    budget: float | str | None,
    metric: Callable[[], SupportsFloat] | None,
) -> Comparison:
    if not callable(fn) or not (metric is None or callable(metric)):
        raise AmpError(f"{command.verb} needs functions for fn and metric. Pass train, not train().")
    is_one = isinstance(precisions, str) or not isinstance(precisions, Iterable)
    command = replace(
        command,
        precisions=tuple(dict.fromkeys(map(canonical_precision, [precisions] if is_one else precisions))),
        steps=positive_count("steps")(steps),
        budget=None if budget is None else parse_budget(budget),
        metric=metric and getattr(metric, "__name__", "metric").strip("<>").replace("lambda", "metric"),
    )
    return run_comparison(command, Work(fn, cell_of_function(fn), metric=metric and Metric(metric)))
