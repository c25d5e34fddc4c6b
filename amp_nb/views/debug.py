"""What %%amp debug measured: magnitudes against the 16-bit ranges, and the error that each module adds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from amp_nb.spec.report import Report
from amp_nb.views import units
from amp_nb.views.blocks import (
    TINTS,
    Piece,
    View,
    arguments,
    badge,
    card,
    code,
    heading,
    join,
    listing,
    muted,
    paragraph,
    section,
    table,
)

Row = Mapping[str, Any]
MAX_LAYERS, MAX_RANKED = 40, 8
FP16_LIMIT = 65504.0
# Exponents of two. bf16 spans the whole axis and far more.
_FIRST, _LAST = -40, 24
_FP16_LEAST, _FP16_MOST = -24, 16
_BINS_PER_CHARACTER = 4
_BARS = "·▁▂▃▄▅▆▇█"


def debug(report: Report) -> View:
    data = report.details.get("debug")
    if not data or not data["layers"]:
        return card(
            heading("Debug"),
            paragraph(
                "No layer was measured. Call an nn.Module with weights, as model(x), in the cell itself."
            ),
        )
    batches = f"{data['batches']:,} {'batch' if data['batches'] == 1 else 'batches'} replayed"
    preview = f", as a preview of {data['dtype']}" if data["is_preview"] else ""
    return card(
        heading("Debug", batches + preview),
        _verdict(data),
        section(
            "Error added", _ranking(data["layers"]), aside=f"{data['dtype']} against fp32 on the same input"
        ),
        _ranges("Activations", data["layers"], "activations", None),
        _ranges("Gradients", data["layers"], "gradients", data["loss_scale"]),
        paragraph(muted(_LEGEND)),
    )


_LEGEND = (
    "Charts count values by magnitude, from 1e-12 to 1e7. fp16 holds what lies between the two marks, 6e-8 to "
    "65,504. bf16 holds the whole axis and beyond, 9e-41 to 3e38. Underflow is the share that rounds to zero."
)


def _error(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return "not finite" if value else ""
    return f"{value:.2%}" if value < 0.1 else f"{value:,.0%}"


def _verdict(data: Row) -> View:
    error = data["error"]
    distance = "is not finite" if isinstance(error, str) else f"differs from fp32's by {_error(error)}"
    start = f"In {data['dtype']} the output {distance}"
    if not data["line"]:
        return paragraph(
            f"{start}, within the {data['tolerance']:.0%} of ordinary rounding. It needs no --keep-fp32."
        )
    words = paragraph(f"{start}. This line brings it to {_error(data['error_after'])}:")
    line = listing(arguments(data["line"]))
    return View(f"{words.text}\n{line.text}", words.html + line.html)


def _name(row: Row) -> View:
    return join(
        code(units.shorten(row["name"], 60)), muted(row["type"]) if row["type"] != row["name"] else ""
    )


def _ranking(layers: Sequence[Row]) -> View:
    ranked = sorted((row for row in layers if row["error"]), key=lambda row: -float(row["error"]))
    rows = [(_name(row), _error(row["error"])) for row in ranked[:MAX_RANKED]]
    return table(("module", "error"), rows, right=("error",))


def _ranges(title: str, layers: Sequence[Row], kind: str, scale: float | None) -> View:
    # A container's output is its last layer's.
    rows = [row for row in layers if row[kind] and (row["leaf"] or row["error"])]
    aside = f"charted and counted for fp16 at the loss scale, {units.scale(scale)}" if scale else ""
    if len(rows) > MAX_LAYERS:
        nearest = sorted(rows, key=lambda row: -_risk(row[kind], scale or 1))[:MAX_LAYERS]
        aside = join(
            f"the {MAX_LAYERS} of {len(rows):,} layers nearest to fp16's limits", aside, by=", "
        ).text
        rows = [row for row in rows if any(row is each for each in nearest)]
    headers = ("module", "magnitudes", "largest", "fp16 underflow", "unscaled", "bf16 underflow")
    cells = [(_name(row), *_figures(row[kind], scale)) for row in rows]
    return section(title, table(headers, cells, right=headers[2:]), aside=aside)


def _risk(summary: Row, scale: float) -> float:
    return max(summary["peak"] * scale / FP16_LIMIT, summary["underflow"]["fp16_scaled"])


def _figures(summary: Row, scale: float | None) -> tuple[Piece, ...]:
    peak, lost = units.number(summary["peak"], 3), summary["underflow"]
    return (
        _histogram(summary["exponents"], round(math.log2(scale or 1))),
        badge(f"{peak} overflows fp16", "red") if summary["peak"] > FP16_LIMIT else peak,
        units.percent(lost["fp16_scaled"]),
        units.percent(lost["fp16"]) if scale else "",
        units.percent(lost["bf16"]),
    )


def _histogram(exponents: Sequence[Sequence[int]], shift: int) -> View:
    counts = [0] * (_LAST - _FIRST)
    for exponent, count in exponents:
        counts[min(max(exponent + shift, _FIRST), _LAST - 1) - _FIRST] += count
    least, most = _FP16_LEAST - _FIRST, _FP16_MOST - _FIRST
    groups = [sum(counts[i : i + _BINS_PER_CHARACTER]) for i in range(0, len(counts), _BINS_PER_CHARACTER)]
    marks = [_BARS[math.ceil(8 * each / max(groups))] for each in groups]
    for edge in (most, least):
        marks.insert(edge // _BINS_PER_CHARACTER, "|")

    def bars(indices: Sequence[int], tint: str) -> str:
        # Even one value shows, since one is enough to overflow.
        heights = ((i, max(round(16 * counts[i] / max(counts)), 2)) for i in indices if counts[i])
        path = "".join(f"M{i} 16v-{height}h1V16" for i, height in heights)
        return f'<path d="{path}" fill="rgb({TINTS[tint]})"/>' if path else ""

    shapes = (
        f'<path d="M0 0h{len(counts)}v16H0" fill="rgba({TINTS["grey"]},.1)"/>'
        f'<path d="M{least} 0v16M{most} 0v16" stroke="rgb({TINTS["violet"]})" vector-effect="non-scaling-stroke"/>'
        + bars(range(least, most), "blue")
        + bars([*range(least), *range(most, len(counts))], "red")
    )
    svg = (
        f'<svg viewBox="0 0 {len(counts)} 16" preserveAspectRatio="none" aria-hidden="true" '
        f'style="display:inline-block;width:192px;height:16px;vertical-align:-3px;margin:0">{shapes}</svg>'
    )
    return View("".join(marks), svg)
