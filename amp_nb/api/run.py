"""What `amp_nb.amp(...)` returns: a context manager, and a decorator."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import TracebackType
from typing import Any, ClassVar, TypeVar, cast

from torch.amp import GradScaler

from amp_nb import backends
from amp_nb.backends.host import ipython_shell
from amp_nb.compat.interrupts import StopGuard, uninterruptible
from amp_nb.compat.patches import kept_in_place
from amp_nb.core.events import StepKind
from amp_nb.precision.cures import Cures, SavedCures, load_cures, with_cures
from amp_nb.session.history import STATE
from amp_nb.session.output import Output
from amp_nb.session.runner import Runner, plan_for
from amp_nb.session.session import ACTIVE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.loss_scale import LossScale, from_state, no_scale_state
from amp_nb.spec.report import Report
from amp_nb.spec.request import Request
from amp_nb.state.cells import Cell, cell_of_frame, cell_of_function

Function = TypeVar("Function", bound=Callable[..., Any])
LONG_CALL_STEPS = 8
CALLS_BEFORE_KEEPING = 16


class Run:
    """Every block or call of one Run adds to the same report and shares one loss scale."""

    # The last block that held a single step, and the warnings that it has shown.
    _one_step_block: ClassVar[tuple[object, set[str]]] = None, set()

    def __init__(self, request: Request, scaler: GradScaler | None = None) -> None:
        if request.nproc > 1 and backends.detect(request.device).device != "xla":
            raise AmpError("nproc belongs to the %%amp magic. In a script, use torchrun and leave it out.")
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise AmpError(
                f"scaler is a {type(scaler).__name__}. Pass a torch.amp.GradScaler, or leave it out."
            )
        if scaler is not None and request.loss_scale != "dynamic":
            raise AmpError("scaler and loss_scale both set the loss scale. Leave one out.")
        self._request, self._users_scaler = request, scaler
        self._runner: Runner | None = None
        self._loaded: LossScale | None = None
        self._cell = Cell()
        self._site: object = None
        self._depth = self._steps_at_start = self._calls = 0
        self._report_is_stale = self._keeps_patches = False
        self._between_calls = ExitStack()
        weakref.finalize(self, self._between_calls.close)

    @property
    def report(self) -> Report:
        """The final report; while the block runs, the latest frame."""
        if self._runner and self._depth:
            return self._runner.session.frame()
        self._settle()
        if self._runner is None or self._runner.report is None:
            raise AmpError(
                "This run has not started. Read .report in or after its with block, or after a call."
            )
        return self._runner.report

    def state_dict(self) -> dict[str, Any]:
        """The loss scale and the cures, as plain data for `torch.save`."""
        scale = (self._runner and self._runner.session.scaler.current()) or self._loaded
        cures = self._runner.session.run.shared(Cures).saved if self._runner else SavedCures.loaded
        return with_cures(scale.state_dict() if scale else no_scale_state(), cures)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict()` or a GradScaler's state, before the block or inside it."""
        self._loaded = from_state(state)
        load_cures(state, self._runner.session.run if self._runner else None)
        if self._loaded and self._runner:
            self._runner.session.scaler.load(self._loaded)

    def __enter__(self) -> "Run":
        shown = self._runner is None  # a Run that is entered again is a step of a loop
        if self._runner is None:
            caller = sys._getframe(1)
            self._site = id(caller.f_code), caller.f_lineno, self._request
            self._cell = cell_of_frame(caller)
            self._runner = self._new_runner()
            shown = not self._repeats_a_one_step_block(self._runner)
        depth = self._open_depth()
        try:
            self._start(shown)
        except BaseException as error:
            self._stop(depth, error)
            raise
        return self

    @uninterruptible
    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._stop(max(self._depth - 1, 0), error)
        finally:
            if not self._depth and self._runner and self._site:
                one_step = self._runner.session.run.steps == 1
                Run._one_step_block = self._site if one_step else None, self._runner.warned
                self._cell, self._site = Cell(), None  # the caller's frame holds its variables

    def __call__(self, function: Function) -> Function:
        """Decorate a function: one step, or a whole training run."""
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if not callable(function) or inspect.isclass(function) or any(test(function) for test in lazy):
            raise AmpError("amp(...) decorates plain functions. Here, write `with amp_nb.amp(...):` inside.")
        cell = cell_of_function(function)

        @functools.wraps(function, updated=("__dict__",) if inspect.isfunction(function) else ())
        def in_amp(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._runner is None:
                self._cell = cell
                self._runner = self._new_runner()
            depth = self._open_depth()
            try:
                self._start(False)
                result = function(*args, **kwargs)
            except BaseException as error:
                self._stop(depth, error)
                raise
            self._stop(depth, None)
            return result

        in_amp.run = self  # type: ignore[attr-defined]
        return cast(Function, in_amp)

    def _new_runner(self) -> Runner:
        this, scaler = weakref.ref(self), self._users_scaler
        cell = replace(self._cell, variables=lambda: run._cell.variables() if (run := this()) else {})
        plan = plan_for(self._request, cell)
        if scaler is None:
            runner = Runner(plan, cell, scale=self._loaded)
        else:
            scaled = plan if scaler.is_enabled() else replace(plan, loss_scale="off")
            runner = Runner(scaled, cell, scale=self._loaded or from_state(scaler.state_dict()))
            if plan.loss_scale == "off":
                message = f"{plan.precision} does not scale the loss, so scaler is not used. Leave it out."
                runner.session.run.findings.warn("scaler-unused", message)
        runner.session.run.events.step.listen(self._show_if_long)
        return runner

    def _repeats_a_one_step_block(self, runner: Runner) -> bool:
        site, warned = Run._one_step_block
        if site != self._site:
            return False
        runner.warned = warned
        if "block-in-loop" not in warned and not self._request.quiet:
            warned.add("block-in-loop")
            Output().warn(
                "This block starts a new run for every step, which is slow, and each report covers one step. "
                "Put it around the loop, or make `run = amp_nb.amp(...)` once and write `with run:` here."
            )
        return True

    def _show_if_long(self, kind: StepKind, count: int) -> None:
        """A step draws nothing, but a call that holds a whole loop is shown like a cell."""
        if count - self._steps_at_start == LONG_CALL_STEPS and kind == "update" and self._runner:
            self._runner.show_from_now_on()

    def _open_depth(self) -> int:
        """How many blocks and calls of this Run are open. One that was closed from outside does not count."""
        if self._depth and self._runner and self._runner.session not in ACTIVE:
            self._depth = 0
        return self._depth

    @uninterruptible
    def _start(self, shown: bool) -> None:
        runner = self._runner
        if runner is not None and not self._depth:
            self._steps_at_start = runner.session.run.steps
            runner.quiet = self._request.quiet or not shown
            runner.start() if shown else runner.session.start()
        self._depth += 1

    @uninterruptible
    def _stop(self, depth: int, error: BaseException | None) -> None:
        """Close the block or call that started at `depth`, if it did start."""
        was_open, self._depth, runner = self._depth > depth, depth, self._runner
        if depth or not was_open or runner is None:
            return
        self._calls += 1
        is_step = error is None and runner.quiet and self._calls > 1
        if is_step:
            self._postpone_report(runner)
        else:
            self._release()
        try:
            runner.session.stop()
            self._update_users_scaler(runner)
        finally:
            if not is_step:
                runner.finish(error)

    def _postpone_report(self, runner: Runner) -> None:
        """A step may be over in a millisecond. Making its report, or patching torch again, takes as long."""
        STATE.postpone(self._settle)
        if not self._report_is_stale and (shell := ipython_shell()) is not None:
            shell.events.register("post_execute", self._settle)
            self._between_calls.callback(shell.events.unregister, "post_execute", self._settle)
        self._report_is_stale = True
        if self._calls >= CALLS_BEFORE_KEEPING and not self._keeps_patches:
            self._keeps_patches = True
            guard = StopGuard()
            guard.install()
            self._between_calls.callback(guard.remove)
            self._between_calls.enter_context(kept_in_place())

    @uninterruptible
    def _release(self) -> None:
        self._report_is_stale = self._keeps_patches = False
        self._between_calls.close()

    def _settle(self) -> None:
        if self._report_is_stale and self._runner and not self._depth:
            self._release()
            self._runner.show_warnings(self._runner.settle())

    def _update_users_scaler(self, runner: Runner) -> None:
        scaler, session = self._users_scaler, runner.session
        if (
            scaler is not None
            and session.own_scaler.used is not scaler
            and (scale := session.scaler.current())
        ):
            state = {"scale": scale.value, "_growth_tracker": scale.clean_passes}
            scaler.load_state_dict({**scaler.state_dict(), **state})
