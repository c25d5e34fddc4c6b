"""The why view."""

from amp_nb.report import Report
from amp_nb.views.blocks import View


def why(report: Report) -> View:
    return View("", "")
