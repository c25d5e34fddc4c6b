"""Runs the first steps of a cell many times, each time from the same state."""

import ast
import gc
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from amp_nb.comparison import outputs, verdicts
from amp_nb.comparison.budget import Budget, compile_counter
from amp_nb.comparison.files import FileGuard
from amp_nb.comparison.lines import line_for
from amp_nb.comparison.metric import Metric
from amp_nb.comparison.prints import Prints
from amp_nb.comparison.refusal import refuse_lasting_writes
from amp_nb.comparison.trial_memory import TrialMemory
from amp_nb.compat.interrupts import CleanUpStack, StopGuard
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.compat.stack import PACKAGE
from amp_nb.core.context import Context
from amp_nb.core.events import Phase, StepKind
from amp_nb.monitors.steps import WARM_UP_STEPS
from amp_nb.session.session import Session, started_backend
from amp_nb.spec.findings import Findings
from amp_nb.spec.plan import make_plan
from amp_nb.spec.report import Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.speed.channels_last import CONVOLUTIONS
from amp_nb.speed.fused import FUSABLE
from amp_nb.state.cells import Cell
from amp_nb.state.models import Model
from amp_nb.state.snapshot import Snapshot
from amp_nb.state.sources import is_users_file, variables_in

_TRAINING_NAMES = {"backward", "fit", "train", "grad"}
_OPTIMIZER_NAMES = {"optim", "fit", "train"}
LOSER_RATIO, LOSER_STEPS = 1.5, 3
TRACEBACK_FRAMES = 6


class EnoughSteps(BaseException):
    """Ends a trial. It is no Exception, so that a loop's own `except Exception` lets it through."""


@dataclass(frozen=True)
class Work:
    """What is compared: a cell with its namespace, or a function."""

    run: Callable[[], object]
    cell: Cell
    namespace: dict[str, Any] | None = None
    metric: Metric | None = None


@dataclass(frozen=True)
class Limits:
    steps: int
    seconds: float
    memory: int | None = None
    force: bool = False  # run even a cell whose writes cannot be put back


def _clearly_slower(step_ends: list[float], rival_ms: float | None) -> bool:
    if rival_ms is None or len(step_ends) != LOSER_STEPS + 1:
        return False
    return all(1000 * (end - start) > LOSER_RATIO * rival_ms for start, end in pairwise(step_ends))


def _describe(error: Exception, cell: Cell) -> dict[str, object]:
    """The user's part of the traceback, and the library's last line, as text that keeps no tensor alive."""
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(PACKAGE)
    ]
    shown = [each for each in frames if is_users_file(each.filename) or each is frames[-1]]
    lines = [
        f"{'This cell' if each.filename == cell.filename else each.filename}, line {each.lineno}"
        f"{'' if each.name.startswith('<') else f', in {each.name}'}\n    {each.line or ''}"
        for each in shown[-TRACEBACK_FRAMES:]
    ]
    if (cause := error.__cause__) is not None:
        lines.insert(0, f"Caused by {type(cause).__name__}: {cause}"[:1000])
    return {
        "line": next((each.lineno for each in reversed(frames) if each.filename == cell.filename), None),
        "traceback": "\n".join([*lines, f"{type(error).__name__}: {error}"[:1000]]),
        "out_of_memory": is_out_of_memory(error),
    }


class Trials:
    def __init__(
        self, stops: StopGuard, work: Work, runtime: Runtime, request: Request, limits: Limits
    ) -> None:
        self.steps, self.runtime = limits.steps, runtime
        self.findings = Findings()
        self.saw_convolution = self.saw_fusable = False
        self.show_step: Callable[[int], None] = lambda step: None  # is called a few times a second
        self._durations: list[float] = []
        self._work, self._stops = work, stops
        self._prints = Prints()
        self._fp32_calls: dict[int | None, list[outputs.Call]] = {}  # by the number of workers
        backend = started_backend(runtime, request)
        self._memory = TrialMemory(backend, limits.memory, self.findings)
        self._snapshot = self._take_snapshot(Snapshot(backend))
        self._memory.leave_out_copies()
        refuse_lasting_writes(self._snapshot, self.findings, limits.force)
        self._snapshot.note_known_limits(self.findings)
        self._words = set().union(*self._snapshot.words)
        self._files = FileGuard(self.findings, self._words)
        self._budget = Budget(limits.seconds, compile_counter(runtime.device))

    def _take_snapshot(self, snapshot: Snapshot) -> Snapshot:
        work = self._work
        if work.namespace is None:
            snapshot.add_named({"the function's state": work.run})
        else:
            code = compile(work.cell.source, work.cell.filename, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            snapshot.add_code(code, work.namespace)
            if work.metric:
                work.metric.watch({name for name, assigns in variables_in(code) if assigns})
        if work.metric:
            work.metric.save(snapshot)
        return snapshot

    label = staticmethod(line_for)

    @property
    def seconds_left(self) -> float:
        return self._budget.seconds - self._budget.spent()

    @property
    def shortest_seconds(self) -> float:
        """The least that a trial which did not fail took from the budget."""
        return min(self._durations, default=0.0)

    def conclude(self) -> None:
        """Add the findings on what the trials have changed for good."""
        self._snapshot.note_lasting_changes(self.findings)
        self._files.conclude()

    def run(self, request: Request, seconds: float, rival_ms: float | None = None) -> Report:
        """One trial. With `rival_ms`, it ends early once it is clearly the slower."""
        self._budget.start_trial()
        started = self._budget.spent()
        gc.collect()  # the last trial's tensors must not count towards this one's memory
        self._memory.start_trial()
        self._stops.repeat_stop()
        late = Snapshot(beside=self._snapshot)  # what the cell reaches in ways that cannot be foreseen
        with CleanUpStack() as stack:
            stack.callback(self._snapshot.restore)
            stack.callback(late.restore)
            self._files.start_trial(stack)
            self._prints.start_trial(stack, self.label(request))
            report = self._measure(request, late, self._budget.spent() + seconds, rival_ms)
        self._stops.repeat_stop()
        if report.status != "error":
            self._durations.append(self._budget.spent() - started)
        return report

    def _measure(self, request: Request, late: Snapshot, deadline: float, rival_ms: float | None) -> Report:
        session = Session(make_plan(request, self.runtime), self._work.cell)
        recorder = outputs.Recorder(session.run)
        self._save_as_reached(session.run, late)
        self._end_in_time(session.run, deadline, rival_ms)
        try:
            was_cut = self._run_work(session)
        except Exception as error:
            self._stops.repeat_stop()
            details = {"failure": _describe(error, self._work.cell)}
            return self._finished(request, session.report(error), details)
        self._stops.repeat_stop()
        report = session.report()
        found = self._difference(request, recorder.finish())
        report = self._finished(request, report, {"outputs": asdict(found)} if found else {})
        metric = self._work.metric
        return replace(report, metric=metric.measure(was_cut, self.findings)) if metric else report

    def _run_work(self, session: Session) -> bool:
        """Returns whether the work was cut short."""
        threads = set(threading.enumerate())
        try:
            with CleanUpStack() as stack:
                stack.callback(self._files.wait_for_threads, threads)
                stack.callback(session.stop)
                session.start()
                self._work.run()
                # A function that makes one step is called until there are enough.
                single_step = self._work.namespace is None and session.run.steps == 1
                for _ in range(self.steps - 1 if single_step else 0):
                    self._work.run()
        except EnoughSteps:
            return True
        return False

    def _finished(self, request: Request, report: Report, details: dict[str, Any]) -> Report:
        report = replace(report, label=self.label(request), details={**report.details, **details})
        loader = report.details.get("time", {}).get("loader") or {}
        workers = loader.get("workers") or request.workers
        return self._memory.counted(verdicts.over_bursts(report, workers) if workers else report)

    def _difference(self, request: Request, calls: list[outputs.Call]) -> outputs.Difference | None:
        """Workers draw random augmentation differently, so the best match is fp32 with as many workers."""
        alike = self._fp32_calls.get(request.workers)
        expected = alike if alike is not None else next(iter(self._fp32_calls.values()), None)
        if request.precision == "fp32":
            self._fp32_calls.setdefault(request.workers, calls)
        found = outputs.difference(expected, calls) if expected else None
        return replace(found, is_random=True) if found and alike is None else found

    def _is_the_loop(self, kind: StepKind) -> bool:
        """An evaluation or an accumulation may come before the steps that the cell is there for."""
        if kind == "update":
            return True
        later_kinds = _OPTIMIZER_NAMES if kind == "backward" else _TRAINING_NAMES | _OPTIMIZER_NAMES
        return not (self._snapshot.has_optimizer or self._words & later_kinds)

    def _save_as_reached(self, run: Context, late: Snapshot) -> None:
        def save(value: object) -> None:
            if not late.knows(value):
                with run.working(), self._memory.copying():
                    late.add_named({"": value})

        def model(module: torch.nn.Module, record: Model) -> None:
            if record.has_weights:
                self.saw_convolution |= any(isinstance(each, CONVOLUTIONS) for each in module.modules())
                save(module)

        def update(optimizer: torch.optim.Optimizer) -> None:
            self.saw_fusable |= type(optimizer) in FUSABLE and not optimizer.defaults.get("fused")
            save(optimizer)

        run.events.model.listen(model, Phase.SAVE)
        run.events.update.listen(update, Phase.SAVE)

    def _end_in_time(self, run: Context, deadline: float, rival_ms: float | None) -> None:
        ends: list[float] = []

        def end(*_: object) -> None:
            # A loop with a bare `except:` must get no further step.
            for event in (run.events.forward, run.events.backward):
                event.listen(end, Phase.SAVE)
            raise EnoughSteps

        def tick() -> None:
            self._stops.repeat_stop()
            if self._budget.spent() > deadline:
                end()

        def step(kind: StepKind, count: int) -> None:
            counts = self._is_the_loop(kind)
            if counts and count > WARM_UP_STEPS:
                ends.append(time.perf_counter())
            tick()
            if (counts and count >= self.steps) or _clearly_slower(ends, rival_ms):
                end()

        run.events.step.listen(step)
        run.events.tick.listen(tick)
        run.events.tick.listen(lambda: self.show_step(run.steps))
