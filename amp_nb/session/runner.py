"""Runs a session, and reports on it to the live view, the summary, the panel and the history."""

from collections.abc import Callable, Sequence

from amp_nb import views
from amp_nb.backends import detect
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.core.context import Context, Part
from amp_nb.precision.scaling import LossScale
from amp_nb.session.history import STATE
from amp_nb.session.output import Output
from amp_nb.session.session import Session
from amp_nb.spec.plan import Plan, make_plan
from amp_nb.spec.report import Report
from amp_nb.spec.request import Request
from amp_nb.state.cells import Cell
from amp_nb.views.debug import debug as debug_view

BRIEF_SECONDS = 30.0


class Resumption:
    """The loss scale of the last fp16 run, and one that waits for the next."""

    last: LossScale | None = None
    loaded: LossScale | None = None


def plan_for(request: Request, cell: Cell) -> Plan:
    return make_plan(request, detect(request.device, cell.variables(), cell.source))


class Runner:
    def __init__(
        self,
        plan: Plan,
        cell: Cell,
        *,
        debug: bool = False,
        scale: LossScale | None = None,
        extra_parts: Sequence[Callable[[Context], Part]] = (),
        for_script: bool = False,
        is_automatic: bool = False,
    ) -> None:
        self.session = Session(plan, cell, debug=debug, scale=scale, extra_parts=extra_parts)
        self.quiet = plan.request.quiet
        self.report: Report | None = None
        self._debug = debug
        self._for_script = for_script
        self._is_automatic = is_automatic  # `%amp on` started it
        self._output = Output(for_script)
        self.warned: set[str] = set()
        self.session.run.events.tick.listen(self._tick)
        if plan.loss_scale != "off" and scale is None and Resumption.loaded is not None:
            self.session.scaler.load(Resumption.loaded)
            Resumption.loaded = None

    def start(self) -> None:
        if not self._is_automatic:
            self._tick()
        self.session.start()

    def show_from_now_on(self) -> None:
        if self.quiet and not self.session.run.plan.request.quiet:
            self.quiet, self._output = False, Output()

    @uninterruptible
    def finish(self, error: BaseException | None = None) -> Report:
        """Stop the run and show its report. If something could not be put back, raise that afterwards."""
        try:
            self.session.stop()
        except Exception as failure:
            self._conclude(failure)
            raise
        return self._conclude(error)

    def _conclude(self, error: BaseException | None) -> Report:
        report = self.settle(error)
        if not self.quiet:
            self._output.show(views.brief(report) if self._is_brief(report) else views.summary(report))
        if self._debug:
            Output(self._for_script).show(debug_view(report))
        self._output.repeat_erased_warnings()
        self.show_warnings(report)
        self.warned.update(finding.code for finding in report.warnings)
        return report

    def _is_brief(self, report: Report) -> bool:
        is_healthy = report.status == "ok" and not (report.findings or report.cures)
        is_short = report.step_kind != "training" and report.seconds < BRIEF_SECONDS
        return self._is_automatic and is_healthy and is_short

    def settle(self, error: BaseException | None = None) -> Report:
        """Make the final report, and record it as the last."""
        report = self.session.report(error)
        STATE.record(report, replacing=self.report, is_brief=self._is_brief(report))
        self.report = report
        if self.session.run.loss_scale is not None:
            Resumption.last = self.session.scaler.current()
        elif report.step_kind == "training":
            Resumption.last = None
        return report

    def show_warnings(self, report: Report) -> None:
        """Print, once each, the warnings of a quiet run and the hint that belongs under a traceback."""
        for finding in report.warnings:
            key = finding.code if self.quiet and finding.code != "error-hint" else finding.message
            if (self.quiet or finding.code == "error-hint") and key not in self.warned:
                self.warned.add(key)
                self._output.warn(finding.message)

    def _tick(self) -> None:
        frame = self.session.frame()
        STATE.show(frame)
        if self.quiet:
            self.show_warnings(frame)
        else:
            self._output.progress(frame)
