"""Small line charts as inline SVG. All words stay outside the SVG, which some viewers strip."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from amp_nb.spec.report import Points
from amp_nb.views import units
from amp_nb.views.blocks import MUTED, RULE, TINTS, View, as_view, join, tagged

# Curves differ in their dashes as well as in colour.
_COLOURS = ("blue", "amber", "green", "violet", "red", "grey")
_DASHES = ("none", "6 3", "2 3", "9 3 2 3", "12 4")
_WIDTH, _HEIGHT = 400, 100
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class _Axes:
    first: float
    last: float
    low: float
    high: float

    def x(self, step: float) -> float:
        return _WIDTH * (step - self.first) / ((self.last - self.first) or 1)

    def share(self, value: float) -> float:
        # Halves, so that the range of a loss that is blowing up stays finite.
        span = self.high / 2 - self.low / 2
        return min(max((value / 2 - self.low / 2) / span, 0), 1) if span else 0.5

    def y(self, value: float) -> float:
        return _HEIGHT * (0.94 - 0.88 * self.share(value))


def thinned(points: Points, limit: int) -> Points:
    """At most `limit` evenly spaced points, with the first and the last."""
    if len(points) <= limit:
        return points
    return tuple(points[i * (len(points) - 1) // (limit - 1)] for i in range(limit))


def _axes(curves: Sequence[Points], from_zero: bool, clip: bool) -> _Axes | None:
    values = sorted(value for curve in curves for _, value in curve if math.isfinite(value))
    if len(values) < 2:
        return None
    # One slow warm-up step would flatten all the others.
    high = min(values[-1], 2 * values[(len(values) - 1) * 9 // 10]) if clip else values[-1]
    first, last = min(c[0][0] for c in curves if c), max(c[-1][0] for c in curves if c)
    return _Axes(first, last, 0 if from_zero else values[0], high)


def _stroke(path: str, style: int) -> str:
    colour, dashes = TINTS[_COLOURS[style % len(_COLOURS)]], _DASHES[style % len(_DASHES)]
    return (
        f'<path d="{path}" fill="none" stroke="rgb({colour})" stroke-width="1.5" stroke-dasharray="{dashes}" '
        'stroke-linejoin="round" vector-effect="non-scaling-stroke"/>'
    )


def _path(points: Points, axes: _Axes, stairs: bool = False) -> str:
    """A line with a gap wherever a value is not finite."""
    moves, drawing = [], False
    for step, value in points:
        if math.isfinite(value):
            x, y = f"{axes.x(step):.0f}", f"{axes.y(value):.0f}"
            moves.append(f"M{x} {y}" if not drawing else f"H{x}V{y}" if stairs else f"L{x} {y}")
        drawing = math.isfinite(value)
    return "".join(moves)


def _shade(points: Points, axes: _Axes, stairs: bool) -> str:
    if not all(math.isfinite(value) for _, value in points):
        return ""
    outline = f"{_path(points, axes, stairs)}V{_HEIGHT}H{axes.x(points[0][0]):.0f}"
    return f'<path d="{outline}" fill="rgba({TINTS["blue"]},.1)"/>'


def _bars(points: Points, axes: _Axes, count: int) -> str:
    """The curve in characters."""
    values = (value for _, value in thinned(points, count))
    return "".join(_BARS[round(axes.share(value) * 7)] if math.isfinite(value) else "!" for value in values)


def _svg(shapes: str, style: str, stand_in: str = "") -> str:
    """A viewer that strips the SVG's tags is left with the text of `stand_in`."""
    return (
        f'<span style="font-size:10px;color:rgb({TINTS["blue"]})">'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none" aria-hidden="true" '
        f'style="{style};margin:0;overflow:visible"><desc>{stand_in}</desc>{shapes}</svg></span>'
    )


def sparkline(points: Points) -> View:
    """A word-sized curve."""
    points = thinned(points, 36)
    axes = _axes([points], from_zero=False, clip=False)
    if axes is None:
        return View()
    bars = _bars(points, axes, 10)
    style = "display:inline-block;width:64px;height:16px;vertical-align:-2px"
    return View(bars, _svg(_stroke(_path(points, axes), 0), style, bars))


def swatch(style: int) -> View:
    """A sample of the line that `chart` draws for the curve at this index."""
    look = "display:inline-block;width:22px;height:8px;vertical-align:1px"
    return View("", _svg(_stroke(f"M0 50H{_WIDTH}", style), look))


def chart(
    title: str,
    curves: Sequence[Points],
    label: Callable[[float], str] = units.number,
    *,
    from_zero: bool = False,
    clip: bool = False,
    stairs: bool = False,
    marks: Sequence[int] = (),
    height: int = 56,
    legend: View | None = None,
) -> View:
    """Curves over steps, as HTML only. `marks` are steps to flag; `clip` cuts off rare high values."""
    curves = [thinned(curve, 120) for curve in curves]
    axes = _axes(curves, from_zero, clip)
    if axes is None:
        return View()
    axes = _Axes(min([axes.first, *marks]), max([axes.last, *marks]), axes.low, axes.high)
    shapes = "".join(_stroke(_path(curve, axes, stairs), style) for style, curve in enumerate(curves))
    if len(curves) == 1:
        shapes = _shade(curves[0], axes, stairs) + shapes
    if marks:
        ticks = "".join(
            f"M{x} {_HEIGHT}v-22" for x in sorted({round(axes.x(step) / 2) * 2 for step in marks})
        )
        red = f'stroke="rgb({TINTS["red"]})" stroke-width="2" vector-effect="non-scaling-stroke"'
        shapes += f'<path d="{ticks}" {red}/>'
    stand_in = _bars(curves[0], axes, 10) if len(curves) == 1 else "(This viewer hides the chart.)"
    plot = _svg(shapes, f"display:block;width:100%;height:{height}px;border-bottom:{RULE}", stand_in)
    low, high = (as_view(label(value)).html for value in (axes.low, axes.high))
    values = [low] if axes.low == axes.high else [high, low]
    y_axis = _ends(values, f"flex-direction:column;text-align:right;min-width:46px;height:{height}px")
    x_axis = _ends([f"step {axes.first:,}", f"{axes.last:,}"], "")
    return View(
        "",
        f'<div style="flex:1 1 165px;min-width:0"><b style="font-size:11px">{as_view(title).html}</b> '
        f'<div style="display:flex;gap:6px">{y_axis} <div style="flex:1">{plot} {x_axis}</div></div>'
        f"{legend.html if legend else ''}</div>",
    )


def _ends(labels: list[str], style: str) -> str:
    """The labels at the two ends of an axis, or one in its middle."""
    spacing = "space-between" if len(labels) > 1 else "center"
    style = f"display:flex;justify-content:{spacing};font-size:10px;white-space:nowrap;{MUTED};{style}"
    return f'<div style="{style}">{" ".join(f"<span>{label}</span>" for label in labels)}</div>'


def share_bar(parts: Sequence[tuple[str, float, str]]) -> View:
    """One bar of (label, share, tint), above its legend. Parts of under half a percent are left out."""
    shown = [
        (label, share, f"background-color:rgb({TINTS[tint]})")
        for label, share, tint in parts
        if share >= 0.005
    ]
    if not shown:
        return View()
    pieces = "".join(f'<div style="flex:{share:.3f};{colour}"></div>' for _, share, colour in shown)
    look = "display:flex;gap:1px;height:7px;border-radius:4px;overflow:hidden;margin:5px 0 2px"
    dot = "display:inline-block;width:7px;height:7px;border-radius:2px;margin-right:4px"
    legend = (
        View(
            text.text,
            f'<span style="white-space:nowrap"><span style="{dot};{colour}"></span>{text.html}</span>',
        )
        for label, share, colour in shown
        for text in [as_view(f"{label} {units.percent(share)}")]
    )
    words = tagged("div", join(*legend, by=" · "), "font-size:11px;margin-bottom:4px")
    return View(words.text, f'<div style="{look}">{pieces}</div>{words.html}')


def chart_row(*charts: View) -> View:
    """Charts side by side, wrapping when the page is narrow."""
    html = " ".join(each.html for each in charts if each)
    style = "display:flex;flex-wrap:wrap;gap:6px 22px;margin:6px 0"
    return View("", f'<div style="{style}">{html}</div>' if html else "")
