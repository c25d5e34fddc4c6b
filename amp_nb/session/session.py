"""The only thing that changes torch: it assembles the parts of a run, starts them, and undoes them."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from amp_nb.backends import backend_for
from amp_nb.backends.base import Backend
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.core.scaler import Scaler
from amp_nb.core.settings import set_env
from amp_nb.precision.scaling import LossScale, LossScaler
from amp_nb.precision.scaling.own_scaler import OwnScaler
from amp_nb.session.assembly import assemble
from amp_nb.spec.errors import AmpError
from amp_nb.spec.findings import Findings
from amp_nb.spec.plan import Plan
from amp_nb.spec.report import Report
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
    ) -> None:
        backend = started_backend(plan.runtime, plan.request)
        self.run = run = Context(plan, backend, cell, Models(cell.variables), Findings(plan.findings), debug)
        self.own_scaler = OwnScaler(run)
        self.scaler = Scaler(run) if plan.loss_scale == "off" else LossScaler(run, self.own_scaler, scale)
        self._parts = [*assemble(run, self.scaler, self.own_scaler), *(make(run) for make in extra_parts)]
        self._patches = ExitStack()
        self._thread = 0
        self._started = self._seconds = 0.0

    def start(self) -> None:
        if ACTIVE and ACTIVE[-1]._thread != threading.get_ident():
            raise AmpError(
                "Another thread is already running under amp_nb, which serves one run at a time. "
                "Start one run around all the threads."
            )
        self._thread, self._started = threading.get_ident(), time.perf_counter()
        if ACTIVE:
            ACTIVE[-1]._patches.close()
        ACTIVE.append(self)
        try:
            self._install()
        except BaseException:
            self.stop()
            raise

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
        for part in self._parts:
            part.install(self._patches)

    def stop(self) -> None:
        if self not in ACTIVE:
            return
        was_innermost = ACTIVE[-1] is self
        ACTIVE.remove(self)
        self._seconds += time.perf_counter() - self._started
        try:
            self._patches.close()
        finally:
            try:
                self._restore(len(self._parts))
            finally:
                if ACTIVE and was_innermost:
                    ACTIVE[-1]._install()

    def _restore(self, count: int) -> None:
        """Last part first, and all of them even if one raises or Stop is pressed again."""
        try:
            while count:
                count -= 1
                self._parts[count].restore()
        except BaseException:
            self._restore(count)
            raise

    def frame(self) -> Report:
        seconds = self._seconds + (time.perf_counter() - self._started if self in ACTIVE else 0)
        return self._report([part.frame() for part in self._parts], status="running", seconds=seconds)

    def report(self, error: BaseException | None = None) -> Report:
        for part in self._parts:
            part.conclude(error)
        stopped = isinstance(error, KeyboardInterrupt) or type(error).__name__ == "CancelledError"
        return self._report(
            [part.report() for part in self._parts],
            status="ok" if error is None else "interrupted" if stopped else "error",
            error=None if error is None or stopped else f"{type(error).__name__}: {error}"[:500],
            seconds=self._seconds,
        )

    def _report(self, contributions: list[dict[str, Any]], **fields: Any) -> Report:
        run, plan = self.run, self.run.plan
        for contribution in contributions:
            fields.update(contribution)
        for part in self._parts:
            part.revise(fields)
        return Report(
            label=plan.request.arguments(),
            requested=plan.request.precision,
            reason=plan.reason,
            host=plan.runtime.host,
            cell=run.cell.digest,
            cures=tuple(run.cures),
            findings=tuple(run.findings),
            details={**run.details, "facts": dict(run.facts)} if run.facts else dict(run.details),
            **fields,
        )
