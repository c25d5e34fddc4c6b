"""The only thing that changes torch: it assembles the parts of a run, starts them, and undoes them."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from amp_nb.backends import backend_for
from amp_nb.backends.base import Backend
from amp_nb.backends.cuda import is_device_assert
from amp_nb.compat.autocast_blocks import close_autocast_blocks, own_autocast_blocks
from amp_nb.compat.distributed import has_group, has_sharded_a_model
from amp_nb.compat.features import Feature, usable
from amp_nb.compat.function_modes import drop_own_function_modes
from amp_nb.compat.hardware import HAS_PUBLIC_PROBE
from amp_nb.compat.interrupts import StopGuard, uninterruptible
from amp_nb.compat.modes import drop_own_dispatch_modes
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.core.settings import set_env
from amp_nb.precision.scaling import LossScale
from amp_nb.precision.scaling.own_scaler import OwnScaler
from amp_nb.precision.scaling.scaler import LossScaler
from amp_nb.precision.scaling.unscaled import NoScaling
from amp_nb.session.assembly import assemble
from amp_nb.session.self_test import verify_torch
from amp_nb.spec.environment import without_secrets
from amp_nb.spec.errors import AmpError
from amp_nb.spec.findings import Findings
from amp_nb.spec.plan import Plan
from amp_nb.spec.report import Check, Report
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.state.cells import Cell
from amp_nb.state.models import Models

# Innermost last. Only that one has anything patched.
ACTIVE: list["Session"] = []


def started_backend(runtime: Runtime, request: Request) -> Backend:
    backend = backend_for(runtime)
    backend.check_env(dict(request.env))
    with ExitStack() as stack:
        set_env(stack, request.env)
        backend.prepare(request)
        backend.start()
    return backend


def _features_used(plan: Plan) -> list[Feature]:
    """Those that belong to no single part. A part names its own in `needs`."""
    request = plan.request
    is_distributed = request.nproc > 1 or has_group()
    uses = {
        Feature.CORE: True,
        Feature.LOSS_SCALING: plan.loss_scale != "off",
        Feature.EMULATION: plan.emulate,
        Feature.PROCESSES: is_distributed,
        Feature.FSDP: is_distributed and (request.strategy == "fsdp" or has_sharded_a_model()),
        Feature.COMPILE: True,
        Feature.SHORTCUTS: True,
        Feature.FRAMEWORKS: True,
        Feature.CPU_PROBE: plan.device == "cpu" and not HAS_PUBLIC_PROBE,
    }
    return [feature for feature, is_used in uses.items() if is_used]


@uninterruptible
def close_open_runs() -> int:
    """Undo every run of this thread that is still going, and return how many there were."""
    still_open = [session for session in ACTIVE if session.run.thread == threading.get_ident()]
    with ExitStack() as stack:
        for session in still_open:
            stack.callback(session.stop)
    return len(still_open)


@contextmanager
def _trial_run(plan: Plan) -> Iterator[None]:
    session = Session(plan, Cell(), is_self_test=True)
    try:
        session.start()
        yield
    finally:
        session.stop()


class Session:
    """One run. It may start and stop many times, as it does around a decorated step function."""

    def __init__(
        self,
        plan: Plan,
        cell: Cell,
        *,
        debug: bool = False,
        scale: LossScale | None = None,
        extra_parts: Sequence[Callable[[Context], Part]] = (),
        is_self_test: bool = False,
    ) -> None:
        findings = Findings(plan.findings)
        for feature in _features_used(plan):
            usable(feature, findings)
        backend = started_backend(plan.runtime, plan.request)
        if not is_self_test and not ACTIVE:
            verify_torch(plan, _trial_run)
        self.run = run = Context(plan, backend, cell, Models(cell.variables), findings, debug)
        self.own_scaler = run.shared(OwnScaler)
        self.scaler = NoScaling(run) if plan.loss_scale == "off" else LossScaler(run, scale)
        self._parts = [*assemble(run, self.scaler), *(make(run) for make in extra_parts)]
        self._patches = ExitStack()
        self._stand_ins = [(patch, part) for part in self._parts for patch in part.patches]
        # Most parts leave these two empty, and a decorated step would call them all every time.
        self._installs = [part.install for part in self._parts if type(part).install is not Part.install]
        self._restores = [
            part.restore for part in self._parts[::-1] if type(part).restore is not Part.restore
        ]
        self.guard = StopGuard()
        self._started = self._seconds = 0.0
        self._grad_was_enabled, self._autocast_blocks = True, 0
        self._undo_error: BaseException | None = None

    def start(self) -> None:
        """Patch torch. If this raises, even for Stop, nothing stays patched."""
        if ACTIVE and ACTIVE[-1].run.thread != threading.get_ident():
            raise AmpError(
                "Another thread is already running under amp_nb, which serves one run at a time. "
                "Start one run around all the threads."
            )
        try:
            self._start()
        except BaseException:
            self.stop()
            raise

    @uninterruptible
    def _start(self) -> None:
        self.guard.install()
        self.run.thread, self._started = threading.get_ident(), time.perf_counter()
        self._grad_was_enabled, self._undo_error = torch.is_grad_enabled(), None
        self._autocast_blocks = own_autocast_blocks()
        self.run.older_threads = set(threading.enumerate())  # before any patch can catch one of them
        ACTIVE.append(self)
        if len(ACTIVE) > 1:
            ACTIVE[-2]._patches.close()
        self._install()

    def _take_models(self, *_: Any) -> None:
        for outer in ACTIVE[:-1]:
            for part in outer._parts:
                part.hand_over()

    def _install(self) -> None:
        if len(ACTIVE) > 1:
            # Only when it must: a block around a loss lies between the outer run's forward and backward.
            if self.run.plan.casts_weights:
                self._take_models()
            else:
                self.run.events.forward.listen(self._take_models, Phase.SAVE)
                self._patches.callback(self.run.events.forward.discard, self._take_models)
        try:
            for patch, part in self._stand_ins:
                patch.place(part)
            for install in self._installs:
                install(self._patches)
        finally:  # they are the first to leave
            self._patches.callback(self._remove_stand_ins)

    def _remove_stand_ins(self) -> None:
        for patch, _ in self._stand_ins:
            patch.owner = None  # so that all are idle, should one fail to leave
        for patch, _ in reversed(self._stand_ins):
            patch.remove()

    @uninterruptible
    def stop(self) -> None:
        """Undo everything. If a part cannot, the others still do, and its error is raised and reported."""
        if self not in ACTIVE:
            return
        was_innermost = ACTIVE[-1] is self
        ACTIVE.remove(self)
        self._seconds += time.perf_counter() - self._started
        undo = [self._patches.close, *self._restores, self.guard.remove]
        if was_innermost and self.guard.saw_stop:
            undo.insert(0, self._finish_interrupted_blocks)
        if ACTIVE and was_innermost:
            undo.append(ACTIVE[-1]._install)
        for step in undo:
            try:
                step()
            except BaseException as error:
                self._undo_error = self._undo_error or error
        # The cell has had a device-side assert already, or its next use of the GPU will. The report tells of it.
        if self._undo_error is not None and not is_device_assert(self._undo_error):
            raise self._undo_error

    def _finish_interrupted_blocks(self) -> None:
        """Stop may have come as a `with` block was ending, before its `__exit__` had put anything back."""
        drop_own_function_modes()
        drop_own_dispatch_modes()
        close_autocast_blocks(self._autocast_blocks)
        torch.set_grad_enabled(self._grad_was_enabled)
        self.run.own_work = False

    def frame(self) -> Report:
        seconds = self._seconds + (time.perf_counter() - self._started if self in ACTIVE else 0)
        return self._report([part.frame() for part in self._parts], status="running", seconds=seconds)

    def report(self, error: BaseException | None = None) -> Report:
        error, self._undo_error = error or self._undo_error, None
        for part in self._parts:
            part.conclude(error)
        stopped = isinstance(error, KeyboardInterrupt) or type(error).__name__ == "CancelledError"
        return self._report(
            [part.report() for part in self._parts],
            status="ok" if error is None else "interrupted" if stopped else "error",
            error=None if error is None or stopped else self._described(error),
            seconds=self._seconds,
        )

    def _described(self, error: BaseException) -> str:
        return without_secrets(f"{type(error).__name__}: {error}", self.run.plan.request.env)[:500]

    def _report(self, contributions: list[dict[str, Any]], **fields: Any) -> Report:
        run, plan = self.run, self.run.plan
        for contribution in contributions:
            fields.update(contribution)
        for part in self._parts:
            part.revise(fields)
        details = {**run.details, "facts": dict(run.facts)} if run.facts else dict(run.details)
        prose = {"findings": tuple(run.findings), "details": details, "check": fields.pop("check", Check())}
        return Report(
            label=plan.request.arguments(),
            requested=plan.request.precision,
            reason=plan.reason if fields.get("precision") == plan.precision else "",
            host=plan.runtime.host,
            cell=run.cell.digest,
            cures=tuple(run.cures),
            **without_secrets(prose, plan.request.env),
            **fields,
        )
