"""Where the memory of a run went, and how much each precision and --recompute would take."""

from collections.abc import Mapping
from typing import Any

from amp_nb.spec.report import Report
from amp_nb.views import units
from amp_nb.views.blocks import (
    Piece,
    View,
    card,
    dtype_badge,
    finding_list,
    heading,
    join,
    muted,
    paragraph,
    section,
    stats,
    table,
)

_PARTS = ("weights", "gradients", "optimizer", "activations")
_HEADERS = ("precision", *_PARTS, "peak", "with --recompute")
_CODES = ("out-of-memory", "memory-released", "recompute-unused", "recompute-differs")


def _details(report: Report) -> Mapping[str, Any]:
    return report.details.get("memory", {})


def memory_label(report: Report) -> str:
    """Only a high-water mark is called a peak."""
    if figure := report.details.get("memory_figure"):  # a trial may count less than the whole
        return str(figure)
    return "peak memory" if _details(report).get("is_peak", True) else "memory in use"


def _split(report: Report) -> list[tuple[str, str]]:
    return [(name, units.size(amount)) for name, amount in (report.memory_parts or {}).items()]


def split_after_failure(report: Report) -> View:
    """For the summary: where the memory had gone, if the cell ran out of it."""
    return stats(_split(report)) if _details(report).get("ran_out") else View()


def memory(report: Report) -> View:
    """The split of a step's memory as measured, and the estimates for other lines."""
    title = heading(f"Memory, {report.precision} on {report.device}")
    findings = finding_list(each for each in report.findings if each.code in _CODES)
    measured = memory_label(report), units.size(report.memory_bytes)
    if report.memory_parts is None:
        advice = "No step was measured in this run. Run a training or evaluation loop under %%amp first."
        return card(title, stats([measured]), findings or paragraph(advice))
    other = _details(report).get("other")
    return card(
        title,
        stats([measured, *_split(report), ("everything else", units.size(other))]),
        paragraph(muted(_explanation(report))),
        findings,
        _estimates(report),
    )


def _explanation(report: Report) -> str:
    if _details(report).get("ran_out"):
        return "These are the amounts that had been reached."
    text = "Each part is at its largest. The peak can be below their sum, as gradients replace activations."
    if _details(report).get("other") is None:
        return text
    rest = "Python, its libraries, and your data" if report.device == "cpu" else "your data and other tensors"
    return f"{text} Everything else is {rest}."


def _estimates(report: Report) -> View:
    details = _details(report)
    rows = details.get("estimates", ())
    if not rows:
        reason = "There are no estimates, since XLA and compiled code do not show their tensors."
        return paragraph(muted("" if details.get("ran_out") else reason))
    recomputed = {each["precision"]: each["peak"] for each in rows if each["recompute"]}
    shape = " × ".join(map(str, details.get("batch", ())))
    no_blocks = report.step_kind == "training" and not recomputed
    return section(
        "Estimates",
        table(
            _HEADERS, (_row(report, x, recomputed) for x in rows if not x["recompute"]), right=_HEADERS[1:]
        ),
        paragraph(muted("The model has no repeated blocks for --recompute." if no_blocks else "")),
        aside=f"for a batch of {shape}" if shape else "",
    )


def _row(report: Report, estimate: Mapping[str, Any], recomputed: Mapping[str, int]) -> list[Piece]:
    precision = estimate["precision"]
    ran, ran_recomputed = precision == report.precision, bool(_details(report).get("recomputed"))
    return [
        join(dtype_badge(precision), muted("this run" if ran and not ran_recomputed else "")),
        *(units.size(estimate[name]) for name in (*_PARTS, "peak")),
        join(muted("this run" if ran and ran_recomputed else ""), units.size(recomputed.get(precision))),
    ]
