"""The result of a compare or a tune. Its speed claims are made by the analysis, and only shown here."""

from amp_nb.spec.report import Comparison, Report
from amp_nb.views import units
from amp_nb.views.blocks import (
    MUTED,
    Piece,
    View,
    arguments,
    badge,
    callout,
    card,
    finding_list,
    heading,
    join,
    listing,
    muted,
    paragraph,
    stack,
    table,
    tagged,
)
from amp_nb.views.charts import chart, chart_row, swatch
from amp_nb.views.summary_card import status_badge

MAX_CURVES = 6


def comparison(result: Comparison) -> View:
    """A row for each run, their loss curves, and the verdict."""
    return card(comparison_body(result))


def comparison_body(result: Comparison) -> View:
    runs = result.runs
    metric = units.shorten(result.metric or "metric", 24)
    memory = "activations" if any(map(memory_is_activations, runs)) else "memory"
    headers = ("run", "step (middle half)", "speed-up", memory, "skipped", "loss", metric)
    rows = [row for run in runs for row in _rows(run, result)]
    where = f"{units.counted(len(runs), 'run')} on {runs[0].device_name or runs[0].device}" if runs else ""
    tuned = result.kind == "tune" and result.best
    return stack(
        heading(result.kind.capitalize(), where),
        table(headers, rows, right=headers[1:]),
        _losses(result),
        callout("Verdict", result.verdict, "blue")
        if result.best and result.verdict
        else paragraph(result.verdict),
        stack(paragraph("Use this line:"), listing(f"%%amp {result.best}")) if tuned else View(),
        finding_list(result.findings),
    )


def _rows(run: Report, result: Comparison) -> list[tuple[Piece, ...]]:
    best = run.label == result.best and len(result.runs) > 1
    name = join(
        arguments(run.label or run.precision),
        muted("(emulated)") if run.emulated and "--emulate" not in run.label else "",
        badge("best", "green") if best else "",
    )
    if run.status == "error":
        return [(name, join(status_badge(run), units.shorten(run.error or "", 200)))]
    verdict = run.details.get("compare", {})
    figures = (
        join(name, status_badge(run)),
        join(units.milliseconds(run.step_ms) or "not timed", _spread(run)),
        muted("baseline") if run is result.runs[0] else claimed_speedup(run),
        units.size(run.memory_bytes),
        f"{run.skipped_steps:,}",
        units.number(run.loss),
        units.number(run.metric),
    )
    remark = verdict.get("remark")
    return [figures, ("", muted(remark))] if remark else [figures]


def _spread(run: Report) -> View:
    spread = units.spread(run.step_ms_quartiles)
    return tagged("span", f"({spread})" if spread else "", f"display:block;font-size:11px;{MUTED}")


def memory_is_activations(run: Report) -> bool:
    """A process does not shrink between trials, so on a CPU a trial counts the bytes saved for backward."""
    return "compare" in run.details and run.device == "cpu"


def claimed_speedup(run: Report) -> Piece:
    verdict = run.details.get("compare", {})
    if verdict.get("speedup") is None:
        return ""
    return muted("within noise") if verdict.get("within_noise") else f"{verdict['speedup']:.2f}×"


def _losses(result: Comparison) -> View:
    drawable = [run for run in result.runs if len(run.losses) > 1]
    # With many runs, the baseline and the best are the two that must be there.
    drawn = sorted(drawable, key=lambda run: run is not result.runs[0] and run.label != result.best)[
        :MAX_CURVES
    ]
    plot = chart("loss", [run.losses for run in drawn], height=96)
    if not plot:
        return View()
    entries = (
        join(swatch(style), arguments(run.label or run.precision)).html for style, run in enumerate(drawn)
    )
    legend = " ".join(
        f'<span style="display:inline-block;margin-right:14px">{each}</span>' for each in entries
    )
    return stack(chart_row(plot), paragraph(View("", legend)))
