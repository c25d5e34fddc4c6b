"""What %%amp debug measured: each layer's headroom in fp16, the error that it adds, and its gradients."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from amp_nb.spec.report import FOR_SIBLINGS, Report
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
    strong,
    table,
)
from amp_nb.views.cures import records_by_name
from amp_nb.views.why import cures

Row = Mapping[str, Any]
MAX_ROWS = 8
FP16_LIMIT = 65504.0
# Exponents of two. bf16 spans the whole axis and far more.
_FIRST, _LAST = -40, 24
_FP16_LEAST, _FP16_MOST = -24, 16
_BINS_PER_CHARACTER = 4
_REACHED = re.compile(rf"(?!{FOR_SIBLINGS}).* reached ([\d,.e+]+)$")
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
    layers = _with_cures(report, data["layers"])
    preview = f"a preview of {data['dtype']}" if data["is_preview"] else ""
    replayed = f"{data['batches']:,} {'batch' if data['batches'] == 1 else 'batches'} replayed"
    return card(
        heading("Debug", join(replayed, preview, by=", ")),
        _least_headroom(data, layers),
        _verdict(data, is_cured=any("cure" in row for row in layers)),
        cures(report),
        _activations(layers),
        section("Error added", _ranking(layers), aside=f"{data['dtype']} against fp32 on the same input"),
        _gradients(layers, data["loss_scale"]),
        paragraph(muted(_LEGEND)),
    )


_LEGEND = (
    "Headroom is how many times larger a value could be before fp16 overflows. Charts count a layer's outputs by "
    "size, from 1e-12 to 1e7. fp16 holds what lies between the two marks, 6e-8 to 65,504, and bf16 holds it all. "
    "Underflow is the share that rounds to zero."
)


def _with_cures(report: Report, layers: Sequence[Row]) -> list[Row]:
    """A cured layer no longer holds 16-bit values, so its cure tells what it reached."""
    records: dict[str, object] = {**records_by_name(report)}
    cured = {records.get(each.module, each.module): each for each in report.cures if "fp" in each.change}
    found = ((row, cured.get(records.get(row["name"], row["name"]))) for row in layers)
    return [row if cure is None else {**row, "cure": cure} for row, cure in found]


def _largest(row: Row) -> float | None:
    """Of the values that the module held in 16 bits. A report from an earlier release knows only its output."""
    if "cure" in row and (reached := _REACHED.match(row["cure"].reason)):
        return float(reached[1].replace(",", ""))
    source = row["largest"] if "largest" in row and "cure" not in row else row["activations"]
    return source and source.get("value", source.get("peak"))


def _by_headroom(layers: Sequence[Row]) -> list[Row]:
    return sorted(filter(_largest, layers), key=lambda row: ("cure" not in row, -(_largest(row) or 0)))


def _least_headroom(data: Row, layers: Sequence[Row]) -> View:
    if not (rows := _by_headroom(layers)):
        return View()
    row, value = rows[0], _largest(rows[0]) or 0
    if cure := row.get("cure"):
        return paragraph(strong("Least headroom:"), _name(row), f"was cured, as {cure.reason}.")
    op = f" in {row['largest']['op']}" if row.get("largest") else ""
    against = "beyond" if value > FP16_LIMIT else f"{units.percent(value / FP16_LIMIT)} of"
    calls, watched = data.get("calls", 0), data.get("watched_calls", 0)
    if not watched:
        seen = "Only the replayed batches were measured."
    elif watched == calls:
        seen = f"Every op was watched, in {units.counted(calls, 'model call')}."
    else:
        seen = f"Every op was watched in {watched:,} of {units.counted(calls, 'model call')}."
    reaches = f"reaches {units.number(value, 3)}{op}, {against} fp16's limit of 65,504."
    return paragraph(strong("Least headroom:"), _name(row), reaches, muted(seen))


def _error(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return "not finite" if value else ""
    return f"{value:.2%}" if value < 0.1 else f"{value:,.0%}"


def _verdict(data: Row, is_cured: bool) -> View:
    error = data["error"]
    distance = "is not finite" if isinstance(error, str) else f"differs from fp32's by {_error(error)}"
    start = f"In {data['dtype']}{', with the cures below,' * is_cured} the output {distance}"
    ordinary = f"{start}, within the {data['tolerance']:.0%} of ordinary rounding."
    if error is None:
        words = "The output could not be compared with fp32's."
    elif float(error) > data["tolerance"]:
        words = f"{start}. This line brings it to {_error(data['error_after'])}:"
    else:
        words = ordinary if data["line"] or is_cured else f"{ordinary} It needs no --keep-fp32."
    if not data["line"]:
        return paragraph(words)
    if not words.endswith(":"):
        words += " This line moves the values that are near the limit to fp32:"
    text, line = paragraph(words), listing(arguments(data["line"]))
    return View(f"{text.text}\n{line.text}", text.html + line.html)


def _name(row: Row) -> View:
    return join(
        code(units.shorten_path(row["name"], 60)), muted(row["type"]) if row["type"] != row["name"] else ""
    )


def _ranking(layers: Sequence[Row]) -> View:
    ranked = sorted((row for row in layers if row["error"]), key=lambda row: -float(row["error"]))
    rows = [(_name(row), _error(row["error"])) for row in ranked[:MAX_ROWS]]
    return table(("module", "error"), rows, right=("error",))


def _first_rows(count: int, order: str) -> str:
    return f"{order} first" + (f", {MAX_ROWS} of {count:,} layers" if count > MAX_ROWS else "")


def _activations(layers: Sequence[Row]) -> View:
    def cells(row: Row) -> tuple[Piece, ...]:
        value, outputs = _largest(row) or 0, row["activations"]
        headroom: Piece = f"{units.number(FP16_LIMIT / value, 2)}×"
        if "cure" in row or value > FP16_LIMIT:
            headroom = badge("cured", "blue") if "cure" in row else badge("overflows fp16", "red")
        return (
            _name(row),
            _histogram(outputs["exponents"], 0) if outputs else "",
            units.number(value, 3),
            code(row["largest"]["op"]) if row.get("largest") else "",
            headroom,
            units.percent(outputs["underflow"]["fp16"]) if outputs else "",
        )

    rows = _by_headroom(layers)
    headers = ("module", "outputs", "largest", "in", "headroom", "fp16 underflow")
    shown = table(headers, map(cells, rows[:MAX_ROWS]), right=("largest", "headroom", "fp16 underflow"))
    return section("Activations", shown, aside=_first_rows(len(rows), "least headroom"))


def _gradients(layers: Sequence[Row], scale: float | None) -> View:
    factor = scale or 1

    def risk(row: Row) -> float:
        summary = row["gradients"]
        return max(summary["peak"] * factor / FP16_LIMIT, summary["underflow"]["fp16_scaled"])

    def cells(row: Row) -> tuple[Piece, ...]:
        summary = row["gradients"]
        return (
            _name(row),
            _histogram(summary["exponents"], round(math.log2(factor))),
            units.number(summary["peak"] * factor, 3),
            units.percent(summary["underflow"]["fp16_scaled"]),
            units.percent(summary["underflow"]["fp16"]) if scale else "",
            units.percent(summary["underflow"]["bf16"]),
        )

    # A container's output is its last layer's.
    rows = sorted((x for x in layers if x["gradients"] and (x["leaf"] or x["error"])), key=risk, reverse=True)
    headers = ("module", "sizes", "largest", "fp16 underflow", "with no scale", "bf16 underflow")
    scaled = f"multiplied by the loss scale, {units.scale(scale)}" if scale else ""
    aside = join(scaled, _first_rows(len(rows), "nearest to fp16's limits"), by="; ")
    return section("Gradients", table(headers, map(cells, rows[:MAX_ROWS]), right=headers[2:]), aside=aside)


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
