"""The result of a compare or a tune. Its claims are made in `comparison`, and only shown here."""

import math
from collections.abc import Callable, Mapping
from typing import Any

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
from amp_nb.views.charts import chart, chart_row, sparkline, swatch
from amp_nb.views.cures import have_held
from amp_nb.views.summary_card import status_badge

MAX_CURVES = 6
_RESULTS = {True: ("agree", "green"), False: ("differ", "red"), None: ("not compared", "grey")}


def comparison(result: Comparison) -> View:
    """A row for each run, their loss curves, and the verdict."""
    return card(comparison_body(result))


def comparison_body(result: Comparison) -> View:
    runs = result.runs
    metric = units.shorten(result.metric or "metric", 24)
    headers = (
        "run",
        "step (middle half)",
        "speed-up",
        _memory_heading(result),
        "skipped",
        "loss",
        metric,
        "results",
    )
    rows = [row for run in runs for row in _rows(run, result)]
    where = f"{units.counted(len(runs), 'run')} on {runs[0].device_name or runs[0].device}" if runs else ""
    return stack(
        heading(result.kind.capitalize(), where),
        table(headers, rows, right=headers[1:]),
        _tracebacks(result),
        _losses(result),
        callout("Verdict", result.verdict, "blue")
        if result.best and result.verdict
        else paragraph(result.verdict),
        _line_to_use(result),
        finding_list(result.findings),
    )


def of_each_run(view: Callable[[Report], View], result: Comparison) -> View:
    """A view such as `%amp why` after a comparison: one run of each precision, and all that went wrong."""
    ran = [run for run in result.runs if run.seconds or run.status != "error"] or result.runs
    typical = {run.precision: run for run in reversed(ran)}
    typical.update({run.precision: run for run in ran if run.label == result.best})
    shown = [
        run for run in ran if typical[run.precision] is run or run.agrees is False or run.status == "error"
    ]
    return stack(*(stack(paragraph(arguments(f"%%amp {run.label}")), view(run)) for run in shown))


def _memory_heading(result: Comparison) -> str:
    named = next(
        (run.details["memory_figure"] for run in result.runs if "memory_figure" in run.details), None
    )
    return str(named or ("activations" if any(map(memory_is_activations, result.runs)) else "memory"))


def _name(run: Report, result: Comparison) -> View:
    label = run.label or run.precision
    asked, _, options = label.partition(" ")
    if asked == "fp32" != run.precision:  # the cell has 16-bit weights or an autocast of its own
        named = join(f"unchanged ({run.precision})", arguments(options))
    else:
        named = join(arguments(label), muted(f"(ran {run.precision})") if asked != run.precision else "")
    return join(
        arguments(label) if run.status == "error" else named,
        muted("(emulated)") if run.emulated and "--emulate" not in label else "",
        _mark(run, result) if run.label == result.best and len(result.runs) > 1 else "",
    )


def _mark(chosen: Report, result: Comparison) -> View:
    """Another row may show a smaller time and still lose, as its results differ or its lead is noise."""
    others = [run for run in result.runs if run is not chosen and run.status != "error"]
    is_fastest = all(
        not run.emulated and (run.step_ms or 0) >= (chosen.step_ms or math.inf) for run in others
    )
    return badge("best" if others and is_fastest else "use this", "green")


def _rows(run: Report, result: Comparison) -> list[tuple[Piece, ...]]:
    if run.status == "error":
        return [(_name(run, result), join(status_badge(run), units.shorten(run.error or "", 200)))]
    is_baseline = run is result.runs[0]
    figures = (
        join(_name(run, result), status_badge(run)),
        join(units.milliseconds(run.step_ms) or "not timed", _spread(run)),
        muted("baseline") if is_baseline else _speedup(run, result),
        units.size(run.memory_bytes),
        f"{run.skipped_steps:,}",
        units.number(run.loss),
        units.number(run.metric),
        "" if is_baseline else badge(*_RESULTS[run.agrees]),
    )
    outputs = run.details.get("outputs")
    is_worth_a_line = result.kind == "compare" or run.label == result.best or run.agrees is False
    notes = [
        _outputs(outputs) if outputs and is_worth_a_line and not is_baseline else "",
        _cures(run),
        run.details.get("compare", {}).get("remark"),
    ]
    return [figures, *(("", muted(note)) for note in notes if note)]


def _outputs(found: Mapping[str, Any]) -> str:
    largest = found["largest"]
    if largest is None or not math.isfinite(largest):
        return "Outputs: not finite, or of another shape."
    figures = [f"largest difference {largest:.2g}"]
    if found["cosine"] is not None:
        # It is never rounded up to 1.
        figures.append(f"cosine {math.floor(found['cosine'] * 1e5 + 1e-6) / 1e5:.5f}")
    if found["choices"]:
        figures.append(f"{found['choice']} the same in {found['matches']:,} of {found['choices']:,}")
    text = f"Outputs of {units.counted(found['calls'], 'model call')}: {', '.join(figures)}."
    if found["parted_at"]:
        text += f" From call {found['parted_at']} on it was fed other tokens, so those were not compared."
    if found["is_random"] and (found["distance"] or 0) > 0.1:
        text += " Dropout or augmentation may have drawn other random numbers."
    return text


def _cures(run: Report) -> str:
    cures = list(dict.fromkeys(cure.option or f"{cure.module} ({cure.change})" for cure in run.cures))
    more = f" and {len(cures) - 4} more" if len(cures) > 4 else ""
    verb = "Cured itself with" if have_held(run) else "Tried"
    return f"{verb} {', '.join(cures[:4])}{more}." if cures else ""


def _spread(run: Report) -> View:
    spread = units.spread(run.step_ms_quartiles)
    return tagged("span", f"({spread})" if spread else "", f"display:block;font-size:11px;{MUTED}")


def memory_is_activations(run: Report) -> bool:
    """On a CPU, a trial's figure is not the size of the process, which is what a plain run reports."""
    return "compare" in run.details and run.device == "cpu"


def _speedup(run: Report, result: Comparison) -> Piece:
    if run.emulated:
        return muted("not measured")
    chosen = next((each.step_ms for each in result.runs if each.label == result.best), None)
    seems_faster = run.agrees is not False and (run.step_ms or math.inf) < (chosen or 0)
    return claimed_speedup(run) or (muted("not confirmed") if seems_faster else "")


def claimed_speedup(run: Report) -> Piece:
    verdict = run.details.get("compare", {})
    if verdict.get("speedup") is None:
        return ""
    return muted("within noise") if verdict.get("within_noise") else f"{verdict['speedup']:.2f}×"


def _tracebacks(result: Comparison) -> View:
    failures = (run.details.get("failure", {}) for run in result.runs)
    texts = dict.fromkeys(each["traceback"] for each in failures if each and not each["out_of_memory"])
    return stack(*map(listing, texts))


def _line_to_use(result: Comparison) -> View:
    if result.kind != "tune" or not result.best:
        return View()
    return stack(
        paragraph("Use this line:"),
        listing(f"%%amp {result.best}"),
        paragraph(muted("To make it the default of a bare %%amp, run"), arguments(f"%amp {result.best}")),
    )


def _losses(result: Comparison) -> View:
    drawable = [run for run in result.runs if len(run.losses) > 1]
    # With many runs, the baseline and the best are the two that must be there.
    drawable.sort(key=lambda run: run is not result.runs[0] and run.label != result.best)
    drawn = drawable[:MAX_CURVES]
    plot = chart("loss", [run.losses for run in drawn], height=96)
    if not plot:
        return View()
    entries = (
        join(swatch(style), _name(run, result), _if_untrusted(run)).html for style, run in enumerate(drawn)
    )
    legend = " ".join(
        f'<span style="display:inline-block;margin-right:14px">{each}</span>' for each in entries
    )
    return stack(chart_row(plot), paragraph(View("", legend)))


def _if_untrusted(run: Report) -> View:
    """The loss in characters. It shows only where SVG tags are stripped, as in a notebook that is not trusted."""
    return View("", f'<svg style="display:none"><desc>{sparkline(run.losses).text}</desc></svg>')
