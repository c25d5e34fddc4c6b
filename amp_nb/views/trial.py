"""Draws a stored report once. Only the views know what belongs in its `details`, so that is how those are checked."""

from amp_nb.spec.report import Comparison, Report
from amp_nb.views import History, comparison, dtypes, ops, summary
from amp_nb.views.debug import debug
from amp_nb.views.hlo import hlo
from amp_nb.views.memory import memory
from amp_nb.views.time import time
from amp_nb.views.why import why


def draw_every_view(report: Report) -> None:
    for view in (summary, dtypes, ops, why, time, memory, debug, hlo):
        view(report)
    History([report, report]).table()
    comparison(Comparison((report, report), report.precision))
