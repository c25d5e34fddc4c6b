"""One run: its live frame, its final summary, and the panel's larger picture of it."""

import math
from collections.abc import Iterable

from amp_nb.spec.report import Cure, Report
from amp_nb.views import losses, time, units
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
    pairs,
    paragraph,
    stack,
    stats,
    strong,
)
from amp_nb.views.charts import chart, chart_row, sparkline
from amp_nb.views.memory import memory_label, split_after_failure
from amp_nb.views.modules import layers_by_dtype

MAX_LISTED = 8
MAX_CURED_MODULES = 3
_STATUSES = {
    "running": ("running", "green"),
    "error": ("failed", "red"),
    "interrupted": ("interrupted", "amber"),
}


def summary(report: Report) -> View:
    """The live frame of a running report, or the summary of a finished one."""
    running = report.status == "running"
    figures = _figures(report, sparklines=True)
    if running:
        return card(_title(report), figures, pairs(_extras(report)), finding_list(report.warnings))
    return card(_title(report), figures, time.bar(report), _account(report))


def dashboard(report: Report) -> View:
    """The summary with full charts and no frame, for the panel."""
    figures = _figures(report, sparklines=False)
    return stack(_title(report), figures, time.bar(report), _charts(report), _account(report))


def warnings(report: Report) -> View:
    """Only the warnings; empty when there are none."""
    return card(finding_list(report.warnings))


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


def _title(report: Report) -> View:
    name = report.device_name
    where = join(
        strong(dtype_badge(report.precision)),
        "(emulated)" if report.emulated else "",
        "on",
        strong(report.device),
        muted(f"({name})") if name and name.lower() != report.device else "",
    )
    settings = arguments(f"%%amp {report.label}") if report.label else ""
    return paragraph(join(where, settings, status_badge(report), _phase(report), by=" · "))


def _phase(report: Report) -> str:
    """What a running loop is doing, and how far it has come."""
    phase, loader = report.details.get("phase"), report.details.get("loader")
    if report.status != "running" or phase is None:
        return ""
    if loader and phase["name"] != "sampling":
        total = f" of {loader['batches']:,}" if loader["batches"] else ""
        return f"{phase['name']}, batch {loader['batch']:,}{total}"
    return f"{phase['name']}, {units.counted(phase['calls'], 'call')}" if phase["calls"] else phase["name"]


def _time_left(report: Report) -> str:
    seconds = report.details.get("loader", {}).get("seconds_left")
    return "" if seconds is None else units.duration(seconds)


def _throughput(report: Report) -> tuple[str, str]:
    """A live frame gives that of the phase that it shows."""
    if report.step_kind == "evaluation" or report.details.get("phase", {}).get("name") in (None, "training"):
        return time.throughput(report)
    is_validation = report.details["phase"]["name"] == "validation"
    rate = report.details.get("loader", {}).get("samples_per_second") if is_validation else None
    return "samples/s", units.rate(rate)


def _figures(report: Report, sparklines: bool) -> View:
    step_time = join(units.milliseconds(report.step_ms))
    if sparklines:
        step_time = step_time and join(step_time, sparkline(report.step_times, timing=True))
    scaled = report.loss_scale is not None
    return stats(
        [
            ("evaluation steps" if report.step_kind == "evaluation" else "steps", f"{report.steps:,}"),
            ("median step", step_time),
            _throughput(report),
            *losses.figures(report, sparklines),
            ("loss scale", units.scale(report.loss_scale)),
            ("skipped", f"{report.skipped_steps:,}" if scaled or report.skipped_steps else ""),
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


def _account(report: Report) -> View:
    """What ran and why, and what came of it."""
    repairs = [f"{repair.op}: {repair.what}" for repair in report.repairs]
    rows: list[tuple[str, Piece]] = [
        ("asked for", _choice(report)),
        *(("" if i else "layers", group) for i, group in enumerate(layers_by_dtype(report.modules))),
        ("check", report.check.message),
        *(
            ("" if i else "cured", _cure(alike))
            for i, alike in enumerate(_grouped(report.cures)[:MAX_LISTED])
        ),
        ("repaired", _listed(repairs, "; ")),
        *_extras(report),
    ]
    failed = report.status == "error" and report.error
    error = callout("Error", units.shorten(report.error or "", 300), "red") if failed else View()
    advice = "" if failed else time.advice(report)
    return stack(
        pairs(rows),
        error,
        split_after_failure(report),
        callout("Time", advice) if advice else View(),
        finding_list(report.findings),
    )


def _grouped(cures: Iterable[Cure]) -> list[list[Cure]]:
    """A model's repeated blocks tend to need the same cure."""
    groups: dict[tuple[str, str], list[Cure]] = {}
    for cure in cures:
        groups.setdefault((cure.change, cure.reason), []).append(cure)
    return list(groups.values())


def _cure(alike: list[Cure]) -> View:
    first = alike[0]
    modules = _listed(list(dict.fromkeys(cure.module for cure in alike)), ", ", MAX_CURED_MODULES)
    reason = f", because {first.reason}" if first.reason else ""
    options = " ".join(dict.fromkeys(cure.option for cure in alike if cure.option))
    pin = join("To pin it, add", arguments(options)) if options else ""
    return join(f"{modules}: {first.change} from step {first.step:,}{reason}.", pin)


def _choice(report: Report) -> str:
    if not report.reason and report.requested in ("", report.precision):
        return ""
    choice = f"{report.requested or 'auto'}, ran {report.precision}"
    return f"{choice}: {report.reason}" if report.reason else choice


def _extras(report: Report) -> list[tuple[str, Piece]]:
    ranks = [
        f"{rank['rank']}: {units.milliseconds(rank['step_ms']) or 'not timed'} "
        f"({units.counted(rank['steps'], 'step')})"
        for rank in report.details.get("ranks", ())
    ]
    return [
        ("compiled", units.counted(report.compiles, "graph") if report.compiles is not None else ""),
        ("ranks", _listed(ranks, ", ")),
        *((str(label), str(fact)) for label, fact in report.details.get("facts", {}).items()),
    ]


def _listed(items: list[str], by: str, most: int = MAX_LISTED) -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return by.join(items[:most] + more)
