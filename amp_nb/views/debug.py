"""The debug view."""

from amp_nb.report import Report
from amp_nb.views.blocks import View


def debug(report: Report) -> View:
    return View("", "")
