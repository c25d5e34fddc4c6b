"""One run: its live frame, its final summary, and the panel's larger picture of it."""

import math
import re
import textwrap
from collections.abc import Iterable

from amp_nb.spec.report import Report
from amp_nb.views import cures, losses, time, units
from amp_nb.views.blocks import (
    Piece,
    View,
    arguments,
    badge,
    callout,
    card,
    dtype_badge,
    finding_list,
    join,
    muted,
    page,
    pairs,
    paragraph,
    stack,
    stats,
    strong,
)
from amp_nb.views.charts import chart, chart_row
from amp_nb.views.memory import memory_label, split_after_failure

WIDTH = 160  # of a line of text. HTML wraps by itself.
MAX_RANKS = 8
_STATUSES = {
    "running": ("running", "green"),
    "error": ("failed", "red"),
    "interrupted": ("interrupted", "amber"),
}


def summary(report: Report) -> View:
    """The live frame of a running report, or the summary of a finished one: four lines, if all went well."""
    rest = finding_list(report.warnings) if report.status == "running" else _account(report)
    view = card(_title(report), _figures(report, sparklines=True), _what_ran(report), rest)
    return View("\n".join(map(_wrapped, view.text.splitlines())), view.html)


def _packed(pieces: Iterable[str], by: str, width: int) -> list[str]:
    """As many pieces to a line as fit."""
    lines: list[str] = []
    for piece in pieces:
        if lines and len(lines[-1] + by + piece) <= width:
            lines[-1] += by + piece
        else:
            lines.append(piece)
    return lines


def _wrapped(text: str) -> str:
    """A long line breaks between sentences where it can."""
    if len(text) <= WIDTH:
        return text
    sentences = _packed(re.split(r"(?<=\.) ", text), " ", WIDTH - 2)
    return "\n  ".join(
        x for each in sentences for x in textwrap.wrap(each, WIDTH - 2, break_on_hyphens=False)
    )


def brief(report: Report) -> View:
    """The one line of a short, healthy cell under `%amp on`."""
    took = f"{units.counted(report.steps, 'call')} in {units.duration(report.seconds)}"
    check = "check passed" if report.check.status == "passed" else ""
    return page(paragraph(join(_where(report), took, _share(report), check, by=" · ")))


def dashboard(report: Report) -> View:
    """The summary with full charts and no frame, for the panel."""
    figures = _figures(report, sparklines=False)
    return stack(
        _title(report), figures, time.bar(report), _charts(report), _what_ran(report), _account(report)
    )


def line(report: Report) -> str:
    """The run on one line, for a terminal to rewrite."""
    return join(
        f"{report.precision} on {report.device}",
        _phase(report) if report.status == "running" else status_badge(report),
        f"step {report.steps:,}",
        f"{units.milliseconds(report.step_ms)}/step" if report.step_ms is not None else "",
        *(join(label, loss) for label, loss in losses.figures(report, sparklines=False) if loss),
        f"scale {units.scale(report.loss_scale)}" if report.loss_scale is not None else "",
        f"{report.skipped_steps:,} skipped" if report.skipped_steps else "",
        units.counted(len(report.warnings), "warning") if report.warnings else "",
        f"{left} left" if (left := _time_left(report)) else "",
        by=" | ",
    ).text


def status_badge(report: Report) -> View:
    """Empty for a run that ended well."""
    return badge(*_STATUSES[report.status]) if report.status in _STATUSES else View()


def _where(report: Report) -> View:
    name = report.device_name
    return join(
        strong(dtype_badge(report.precision)),
        "(emulated)" if report.emulated else "",
        "on",
        strong(report.device),
        muted(f"({name})") if name and name.lower() != report.device else "",
    )


def _title(report: Report) -> View:
    settings = arguments(f"%%amp {report.label}") if report.label else ""
    state = join(status_badge(report), _phase(report), by=" · ")
    reason = muted(report.reason) if report.status != "running" else ""
    return paragraph(join(_where(report), settings, state, reason, by=" · "))


def _phase(report: Report) -> str:
    """What a running loop is doing, and how far it has come."""
    phase, loader = report.details.get("phase"), report.details.get("loader")
    if report.status == "running" and "replay" in report.details:
        return f"comparing a batch with fp32, pass {report.details['replay']:,}"
    if report.status != "running" or phase is None:
        return ""
    if loader:
        total = f" of {loader['batches']:,}" if loader["batches"] else ""
        return f"{phase['name']}, batch {loader['batch']:,}{total}"
    return f"{phase['name']}, {units.counted(phase['calls'], 'call')}" if phase["calls"] else phase["name"]


def _time_left(report: Report) -> str:
    seconds = report.details.get("loader", {}).get("seconds_left")
    return "" if seconds is None else units.duration(seconds)


def _figures(report: Report, sparklines: bool) -> View:
    return stats(
        [
            ("evaluation steps" if report.step_kind == "evaluation" else "steps", f"{report.steps:,}"),
            ("median step", units.milliseconds(report.step_ms)),
            time.throughput(report),
            *losses.figures(report, sparklines),
            (memory_label(report), units.size(report.memory_bytes)),
            ("elapsed", units.duration(report.seconds)),
            ("left in this loader", _time_left(report)),
        ]
    )


def _charts(report: Report) -> View:
    exponents = tuple((step, math.log2(scale)) for step, scale in report.loss_scales if scale > 0)
    if exponents and exponents[-1][0] < report.steps:
        exponents += ((report.steps, exponents[-1][1]),)
    scale_title = "loss scale, ticks at skips" if report.skipped_at else "loss scale"
    timing = chart("step time", [report.step_times], units.milliseconds, from_zero=True, clip=True)
    scale = chart(scale_title, [exponents], lambda e: units.scale(2**e), stairs=True, marks=report.skipped_at)
    memory = chart("memory", [report.memory], units.size, from_zero=True)
    loss = losses.loss_chart(report)
    return (
        stack(chart_row(timing, loss), chart_row(scale, memory)) if scale else chart_row(timing, loss, memory)
    )


def _share(report: Report) -> str:
    totals = report.op_totals
    if totals is None or totals.share_16bit is None or report.precision in ("fp32", "fp64"):
        return ""
    dtype = "16 bits" if report.precision == "fp8" else report.precision.partition("-")[0]
    return f"{units.percent(totals.share_16bit)} of matrix products in {dtype}"


def _what_ran(report: Report) -> View:
    ranks = [
        f"{units.milliseconds(rank['step_ms']) or 'not timed'} ({units.counted(rank['steps'], 'step')})"
        for rank in report.details.get("ranks", ())[:MAX_RANKS]
    ]
    scaled = report.loss_scale is not None
    facts = [
        _share(report),
        f"loss scale {units.scale(report.loss_scale)}" if scaled else "",
        f"skipped {report.skipped_steps:,}" if report.skipped_steps else "",
        cures.protected_line(report),
        f"compiled {units.counted(report.compiles, 'graph')}" if report.compiles is not None else "",
        f"ranks: {', '.join(ranks)}" if ranks else "",
        *(f"{label}: {fact}" for label, fact in report.details.get("facts", {}).items()),
    ]
    return stack(*map(paragraph, _packed(filter(None, facts), " · ", WIDTH)))


def _account(report: Report) -> View:
    """What came of the run."""
    label = "cured" if cures.have_held(report) else "tried"
    rows: list[tuple[str, Piece]] = [("" if i else label, x) for i, x in enumerate(cures.cure_lines(report))]
    failed = report.status == "error" and report.error
    advice = "" if failed else time.advice(report)
    return stack(
        paragraph(cures.check_line(report)),
        pairs(rows),
        callout("Error", units.shorten(report.error or "", 300), "red") if failed else View(),
        split_after_failure(report),
        callout("Time", advice) if advice else View(),
        finding_list(report.findings),
    )
