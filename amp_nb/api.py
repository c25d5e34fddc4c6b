"""The Python interface. It needs no IPython."""

import functools
import inspect
import linecache
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any, TypeVar, cast

import torch

from amp_nb import backends, views
from amp_nb.engine.context import Cell
from amp_nb.engine.scaling.scale import LossScale, from_state, no_scale_state
from amp_nb.errors import AmpError
from amp_nb.kernel import STATE
from amp_nb.plan import Plan
from amp_nb.report import Comparison, Report
from amp_nb.request import Request
from amp_nb.runner import Resumption, Runner, describe_cell, plan_for
from amp_nb.runtime import Runtime
from amp_nb.session import ACTIVE

Function = TypeVar("Function", bound=Callable[..., Any])
LONG_CALL_STEPS = 8


def detect(device: str | None = None) -> Runtime:
    """The host, the best device (or `device`), its native dtypes and the installed versions."""
    return backends.detect(Request().updated(device=device).device)


def device() -> torch.device:
    """The device to train on: a TPU, else a GPU, else the CPU. `--device` overrides it."""
    if ACTIVE:
        return ACTIVE[-1].run.backend.torch_device()
    backend = backends.backend_for(backends.detect(STATE.default.device))
    backend.start()
    return backend.torch_device()


def last_report() -> Report | Comparison | None:
    """The report of the last run, compare or tune; None before the first."""
    return STATE.settled().last


def history() -> views.History:
    """The latest runs, side by side. It has `to_json()` and `to_dataframe()`."""
    return views.History(list(STATE.settled().history))


def state_dict() -> dict[str, Any]:
    """The loss scale of the running or last cell, as plain data for `torch.save`."""
    running = ACTIVE[-1].scaler if ACTIVE else None
    if running is not None:
        running.read_verdicts()
        return running.scale.state_dict()
    STATE.settled()
    scale = None if ACTIVE else Resumption.loaded or Resumption.last
    return scale.state_dict() if scale else no_scale_state()


def load_state_dict(state: Mapping[str, Any]) -> None:
    """Resume the running cell, or else the next fp16 one, from `state_dict()` or a GradScaler's state."""
    scale = from_state(state)
    if not ACTIVE:
        Resumption.loaded = scale
    elif scale and (scaler := ACTIVE[-1].scaler):
        scaler.load(scale)


def cell_of_frame(frame: FrameType) -> Cell:
    filename = frame.f_code.co_filename
    source = f"{frame.f_lineno}\n" + "".join(linecache.getlines(filename))
    return describe_cell(lambda: {**frame.f_globals, **frame.f_locals}, source, filename)


def cell_of_function(function: Callable[..., Any]) -> Cell:
    plain = inspect.unwrap(getattr(function, "func", function))
    try:
        source = inspect.getsource(plain)
    except (OSError, TypeError):
        source = ""

    def variables() -> dict[str, Any]:
        found = dict(getattr(plain, "__globals__", {}))
        if hasattr(plain, "__self__"):
            found.update(getattr(plain.__self__, "__dict__", {}), self=plain.__self__)
        code = getattr(plain, "__code__", None)
        for name, cell in zip(
            getattr(code, "co_freevars", ()), getattr(plain, "__closure__", None) or (), strict=False
        ):
            try:
                found[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        return found

    return describe_cell(variables, source, getattr(getattr(plain, "__code__", None), "co_filename", ""))


class Run:
    """What `amp_nb.amp(...)` returns: a context manager, and a decorator.

    Every block or call of one Run adds to the same report and shares one loss scale.
    """

    def __init__(self, request: Request, scaler: torch.amp.GradScaler | None = None) -> None:
        if request.nproc > 1:
            raise AmpError(
                "nproc belongs to the %%amp magic. In a script, launch with torchrun and leave it out."
            )
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise AmpError(
                f"scaler is a {type(scaler).__name__}. Pass a torch.amp.GradScaler, or leave it out."
            )
        if scaler is not None and request.loss_scale != "dynamic":
            raise AmpError("scaler and loss_scale both set the loss scale. Leave one out.")
        self._request, self._own_scaler = request, scaler
        self._runner: Runner | None = None
        self._loaded: LossScale | None = None
        self._cell: Cell = Cell()
        self._depth = 0
        self._steps_at_start = 0
        self._stale = False
        self._shows_summary = True
        self._next_settling = 0.0

    @property
    def report(self) -> Report:
        """The final report; while the block runs, the latest frame."""
        if self._runner is None:
            raise AmpError(
                "This run has not started. Read .report in or after the with block, or after a call."
            )
        if self._depth:
            return self._runner.session.frame()
        self._settle()
        assert self._runner.report is not None
        return self._runner.report

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, as plain data for `torch.save`."""
        scaler = self._runner.session.scaler if self._runner else None
        if scaler:
            scaler.read_verdicts()
        scale = scaler.scale if scaler else self._loaded
        return scale.state_dict() if scale else no_scale_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict()` or a GradScaler's state, before the block or inside it."""
        self._loaded = from_state(state)
        if self._loaded and self._runner and self._runner.session.scaler:
            self._runner.session.scaler.load(self._loaded)

    def __enter__(self) -> "Run":
        self._start(lambda frame=sys._getframe(1): cell_of_frame(frame))  # type: ignore[misc]
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop(error)
        if not self._depth:
            self._cell = Cell()  # the caller's frame holds its variables

    def __call__(self, function: Function) -> Function:
        """Decorate a function: one step, or a whole training run."""
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if not callable(function) or inspect.isclass(function) or any(test(function) for test in lazy):
            raise AmpError(
                "amp(...) decorates plain functions. Here, use `with amp_nb.amp(...):` inside instead."
            )
        cell = cell_of_function(function)
        self._shows_summary = False

        @functools.wraps(function)
        def in_amp(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._start(lambda: cell)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                self._stop(error)
                raise
            self._stop(None)
            return result

        in_amp.run = self  # type: ignore[attr-defined]
        return cast(Function, in_amp)

    def _start(self, find_cell: Callable[[], Cell]) -> None:
        if self._depth:
            self._depth += 1
            return
        if self._runner is None:
            self._cell = find_cell()
            self._runner = self._new_runner()
        runner = self._runner
        self._steps_at_start = runner.session.run.steps
        runner.quiet = self._request.quiet or not self._shows_summary
        if runner.quiet:
            runner.session.start()
        else:
            runner.start()
        self._depth = 1

    def _new_runner(self) -> Runner:
        this = weakref.ref(self)
        cell = replace(self._cell, variables=lambda: run._cell.variables() if (run := this()) else {})
        plan = plan_for(self._request, cell)
        runner = Runner(self._with_own_scaler(plan), cell, scale=self._loaded or self._own_scale())
        runner.session.run.events.step.append(self._show_if_long)
        if self._own_scaler is not None and plan.loss_scale == "off":
            runner.session.run.findings.warn(
                "scaler-unused",
                f"{plan.precision} does not scale the loss, so scaler is not used. Leave it out.",
            )
        return runner

    def _with_own_scaler(self, plan: Plan) -> Plan:
        disabled = self._own_scaler is not None and not self._own_scaler.is_enabled()
        return replace(plan, loss_scale="off") if disabled else plan

    def _own_scale(self) -> LossScale | None:
        return from_state(self._own_scaler.state_dict()) if self._own_scaler else None

    def _show_if_long(self, kind: str, count: int) -> None:
        """A step function draws nothing, but a call that holds a whole loop is shown like a block."""
        if (
            kind == "update"
            and count - self._steps_at_start == LONG_CALL_STEPS
            and self._runner
            and self._runner.quiet
        ):
            self._runner.show_from_now_on()

    def _stop(self, error: BaseException | None) -> None:
        self._depth -= 1
        runner = self._runner
        if self._depth or runner is None:
            return
        runner.session.stop()
        self._update_own_scaler(runner)
        self._shows_summary = False  # a Run that is entered again is a step of a loop
        if (
            error is not None
            or not runner.quiet
            or runner.report is None
            or time.perf_counter() > self._next_settling
        ):
            self._stale, self._next_settling = False, time.perf_counter() + 2
            runner.finish(error)
        else:
            self._stale = True
            STATE.postpone(self._settle)

    def _settle(self) -> None:
        if self._stale and self._runner and not self._depth:
            self._stale = False
            self._runner.settle()

    def _update_own_scaler(self, runner: Runner) -> None:
        own, session = self._own_scaler, runner.session
        if own is not None and session.scaler is not None and session.own_scaler.used is not own:
            scale = session.scaler.scale
            own.load_state_dict(
                {**own.state_dict(), "scale": scale.value, "_growth_tracker": scale.clean_passes}
            )


def amp(precision: Any = None, *, scaler: torch.amp.GradScaler | None = None, **options: Any) -> Any:
    """Run plain fp32 training code in mixed precision, as a `with` block or a decorator.

    `precision` and `options` are those of `%%amp`, spelled like `keep_fp32=["head"]` or `loss_scale=1024`.
    With no precision, the kernel's default applies. `scaler` is a GradScaler of your own: amp_nb starts
    from its scale and settings, and keeps it up to date.
    """
    if callable(precision):
        return amp(scaler=scaler, **options)(precision)
    default = replace(STATE.default, nproc=1, strategy="ddp")
    if precision is not None:
        options["precision"] = precision
    return Run(default.updated(**options), scaler)
