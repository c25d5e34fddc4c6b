"""Where the memory of a run went, as it was measured."""

from collections.abc import Mapping
from typing import Any

from amp_nb.spec.report import Report
from amp_nb.views import units
from amp_nb.views.blocks import (
    View,
    callout,
    card,
    finding_list,
    heading,
    muted,
    pairs,
    paragraph,
    stack,
    stats,
)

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


def _shape(sizes: list[int]) -> str:
    return "×".join(map(str, sizes))


def _tensor(tensor: Mapping[str, Any]) -> str:
    text = f"{units.shorten(tensor['name'], 70)} {_shape(tensor['shape'])}, {units.size(tensor['bytes'])}"
    if tensor["count"] == 1:
        return text
    return f"{text}; {tensor['count']:,} of that size take {units.size(tensor['total'])}"


def _largest(report: Report) -> View:
    batch, largest = _details(report).get("batch"), _details(report).get("largest", ())
    rows = [("" if index else "largest", _tensor(each)) for index, each in enumerate(largest)]
    return pairs([("measured on", f"a batch of {_shape(batch)}" if batch else ""), *rows])


def split_after_failure(report: Report) -> View:
    """For the summary: where the memory had gone, if the cell ran out of it."""
    return stack(stats(_split(report)), _largest(report)) if _details(report).get("ran_out") else View()


def memory(report: Report) -> View:
    """The split of a step's memory, its largest tensors, and one thing to try."""
    title = heading(f"Memory, {report.precision} on {report.device}")
    findings = finding_list(each for each in report.findings if each.code in _CODES)
    measured = memory_label(report), units.size(report.memory_bytes)
    if report.memory_parts is None:
        nothing = "No step was measured in this run. Run a training or evaluation loop under %%amp first."
        return card(title, stats([measured]), findings or paragraph(nothing))
    advice = _details(report).get("advice")
    return card(
        title,
        stats([measured, *_split(report), ("held before", units.size(_details(report).get("other")))]),
        _largest(report),
        paragraph(muted(_explanation(report))),
        findings,
        callout("To use less", advice) if advice else View(),
    )


def _explanation(report: Report) -> str:
    text = "Each part is at its largest, so their sum can differ from the peak."
    if _details(report).get("other") is None:
        return text
    rest = "Python, its libraries and your data" if report.device == "cpu" else "Your data and other tensors"
    return f"{text} {rest} were held before the first call."
