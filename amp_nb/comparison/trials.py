"""Runs the first steps of a cell many times, each time from the same state."""

import ast
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from amp_nb.backends import detect
from amp_nb.core.context import Context
from amp_nb.core.events import Phase, StepKind
from amp_nb.monitors.steps import WARM_UP_STEPS
from amp_nb.session.session import Session, started_backend
from amp_nb.spec.findings import Findings
from amp_nb.spec.plan import make_plan
from amp_nb.spec.report import Report
from amp_nb.spec.request import Request
from amp_nb.speed.channels_last import CONVOLUTIONS
from amp_nb.speed.fused import FUSABLE
from amp_nb.state.cells import Cell
from amp_nb.state.snapshot import Snapshot

_TRAINING_NAMES = {"backward", "fit", "train", "grad"}
_OPTIMIZER_NAMES = {"optim", "fit", "train"}
LOSER_RATIO, LOSER_STEPS = 1.5, 3


class EnoughSteps(BaseException):
    """Ends a trial. It is no Exception, so that a loop's own `except Exception` lets it through."""


@dataclass(frozen=True)
class Work:
    """What is compared: a cell with its namespace, or a function."""

    run: Callable[[], Any]
    cell: Cell
    namespace: dict[str, Any] | None = None
    metric: Callable[[], Any] | None = None


def _clearly_slower(step_ends: list[float], rival_ms: float | None) -> bool:
    if rival_ms is None or len(step_ends) != LOSER_STEPS + 1:
        return False
    return all(1000 * (end - start) > LOSER_RATIO * rival_ms for start, end in pairwise(step_ends))


class Trials:
    def __init__(self, work: Work, request: Request, steps: int, budget: float) -> None:
        self.steps = steps
        self.runtime = detect(request.device, work.cell.variables(), work.cell.source)
        self.findings = Findings()
        self.saw_convolution = self.saw_fusable = False
        self._work = work
        self._deadline = time.perf_counter() + budget
        self.snapshot = Snapshot(started_backend(self.runtime, request))
        if work.namespace is None:
            self.snapshot.add([("the function's state", work.run), ("the metric's state", work.metric)])
        else:
            code = compile(work.cell.source, work.cell.filename, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            self.snapshot.add_cell(code, work.namespace)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.perf_counter()

    def run(self, request: Request, seconds: float, rival_ms: float | None = None) -> Report:
        """One trial. With `rival_ms`, it ends early once it is clearly the slower."""
        session = Session(make_plan(request, self.runtime), self._work.cell)
        late = Snapshot()  # what the cell reaches in ways that cannot be foreseen
        self._watch(session.run, late, time.perf_counter() + seconds, rival_ms)
        error: Exception | None = None
        gc.collect()  # the last trial's tensors must not count towards this one's memory
        try:
            try:
                session.start()
                self._work.run()
                # A function that makes one step is called until there are enough.
                single_step = self._work.namespace is None and session.run.steps == 1
                for _ in range(self.steps - 1 if single_step else 0):
                    self._work.run()
            except EnoughSteps:
                pass
            except Exception as raised:
                error = raised
            finally:
                session.stop()
            report = session.report(error)
            if self.runtime.device == "cpu":  # a process's size does not fall between trials
                report = replace(
                    report, memory_bytes=report.op_totals.saved_bytes if report.op_totals else None
                )
            return report if error or self._work.metric is None else replace(report, metric=self._measure())
        finally:
            try:
                late.restore()
            finally:
                self.snapshot.restore()

    def _measure(self) -> float | None:
        assert self._work.metric
        try:
            with torch.no_grad():
                return float(self._work.metric())
        except Exception as error:
            self.findings.warn(
                "metric-failed",
                f"--metric raised {type(error).__name__}: {str(error)[:120]}. A run stops in mid-loop, so use only "
                "names that exist by then, in an expression that gives one number.",
            )
            return None

    def _is_the_loop(self, kind: str) -> bool:
        """An evaluation or an accumulation may come before the steps that the cell is there for."""
        names = self.snapshot.reach.names
        if kind == "update":
            return True
        mentions = names & (_OPTIMIZER_NAMES if kind == "backward" else _TRAINING_NAMES | _OPTIMIZER_NAMES)
        return not (self.snapshot.has_optimizer or mentions)

    def _watch(self, run: Context, late: Snapshot, deadline: float, rival_ms: float | None) -> None:
        ends: list[float] = []

        def save_late(value: Any, *_: Any) -> None:
            if not self.snapshot.reach.knows(value) and not late.reach.knows(value):
                with run.working():
                    late.add([("", value)])

        def model(module: torch.nn.Module, record: Any) -> None:
            if record.has_weights:
                self.saw_convolution |= any(isinstance(each, CONVOLUTIONS) for each in module.modules())
                save_late(module)

        def update(optimizer: Any) -> None:
            self.saw_fusable |= type(optimizer) in FUSABLE and not optimizer.defaults.get("fused")
            save_late(optimizer)

        def step(kind: StepKind, count: int) -> None:
            now, counts = time.perf_counter(), self._is_the_loop(kind)
            if counts and count > WARM_UP_STEPS:
                ends.append(now)
            if (counts and count >= self.steps) or now > deadline or _clearly_slower(ends, rival_ms):
                raise EnoughSteps

        def tick() -> None:
            if time.perf_counter() > deadline:
                raise EnoughSteps

        run.events.model.listen(model, Phase.SAVE)
        run.events.update.listen(update, Phase.SAVE)
        run.events.step.listen(step)
        run.events.tick.listen(tick)
