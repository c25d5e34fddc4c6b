"""The hlo view."""

from amp_nb.report import Report
from amp_nb.views.blocks import View


def hlo(report: Report) -> View:
    return View("", "")
