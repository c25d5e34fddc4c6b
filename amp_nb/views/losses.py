"""A run's losses: their recent means, and a curve for each fold, trial or optimizer."""

import math
from dataclasses import dataclass

from amp_nb.spec.report import Points, Report
from amp_nb.views import units
from amp_nb.views.blocks import View, join, tagged
from amp_nb.views.charts import chart, sparkline, swatch

MAX_FIGURES = 5


@dataclass(frozen=True)
class _Curve:
    label: str
    recent: float | None
    points: Points


def _stored(value: float | None) -> float:
    """JSON has no NaN, so a stored report has None in its place."""
    return math.nan if value is None else value


def _curves(report: Report) -> list[_Curve]:
    several = [
        _Curve(each["label"], _stored(each["recent"]), tuple((x, _stored(y)) for x, y in each["points"]))
        for each in report.details.get("loss_curves", ())
    ]
    if several:
        return several
    if "recent_loss" in report.details:
        return [_Curve("recent loss", _stored(report.details["recent_loss"]), report.losses)]
    return [_Curve("loss", report.loss, report.losses)]


def figures(report: Report, sparklines: bool) -> list[tuple[str, View]]:
    """The newest losses, each with its label."""
    return [
        (
            units.shorten(curve.label, 40),
            join(units.number(curve.recent), sparkline(curve.points if sparklines else ())),
        )
        for curve in _curves(report)[-MAX_FIGURES:]
        if curve.recent is not None
    ]


def headline(report: Report) -> str:
    """The summary's last figure for the loss, for a table of runs."""
    return units.number(_curves(report)[-1].recent)


def loss_chart(report: Report) -> View:
    curves = _curves(report)
    if len(curves) == 1:
        return chart("loss", [curves[0].points])
    legend = (join(swatch(index), units.shorten(curve.label, 40)) for index, curve in enumerate(curves))
    below = tagged("div", join(*legend, by=" · "), "font-size:11px")
    return chart("loss", [curve.points for curve in curves], legend=below)
