"""Where a step's time goes: the summary's sentence, and `%amp time`."""

from collections.abc import Mapping
from typing import Any

from amp_nb.spec.report import Report
from amp_nb.views import units
from amp_nb.views.blocks import (
    View,
    callout,
    card,
    code,
    finding_list,
    heading,
    join,
    muted,
    paragraph,
    section,
    stats,
    table,
)
from amp_nb.views.charts import share_bar

# Below these, workers cost about as much as they save, and there is too little to win to speak of.
DATA_SHARE, DATA_MS = 0.25, 2.0
LOADING_SECONDS = 1.0
_MEANINGS = {
    "data": "waiting for a DataLoader",
    "forward": "the models' calls",
    "backward": "backward passes",
    "optimizer": "optimizer steps",
    "other": "the loss function, copies to the device, logging and the rest",
}
_TINTS = {"data": "amber", "forward": "blue", "backward": "violet", "optimizer": "green", "other": "grey"}


def _details(report: Report) -> Mapping[str, Any]:
    return report.details.get("time", {})


def _share(report: Report, part: str) -> float:
    total = sum(report.time_ms.values()) if report.time_ms else 0
    return report.time_ms[part] / total if report.time_ms and total else 0


def waits_for_data(report: Report) -> bool:
    """Whether loading takes so much of a step that loading ahead is worth a try."""
    return bool(report.time_ms and report.time_ms["data"] >= DATA_MS and _share(report, "data") >= DATA_SHARE)


def throughput(report: Report) -> tuple[str, str]:
    """A label and a figure: tokens a second where a model takes token ids, and otherwise samples."""
    tokens = _details(report).get("tokens_per_second")
    return (
        ("tokens/s", units.rate(tokens)) if tokens else ("samples/s", units.rate(report.samples_per_second))
    )


def bar(report: Report) -> View:
    return share_bar([(part, _share(report, part), tint) for part, tint in _TINTS.items()])


def advice(report: Report) -> str:
    """One sentence on what holds the loop back and what to do, or nothing when the model takes the time."""
    faster = "16 bits" if report.precision in ("fp32", "fp64") else "a faster model"
    if waits_for_data(report):
        share = _share(report, "data")
        limit = f"{units.percent(share)} is waiting for data, so {faster} can give at most {1 / share:.1f}x."
        return f"{limit} {_how_to_load_faster(report)}"
    # Validation is no part of a step, and may wait for its own loader.
    seconds = report.details.get("seconds_loading", 0)
    if report.seconds and seconds >= max(2 * DATA_SHARE * report.seconds, LOADING_SECONDS):
        share = seconds / report.seconds
        return f"{units.percent(share)} of the cell is waiting for data. {_how_to_load_faster(report)}"
    return ""


def _how_to_load_faster(report: Report) -> str:
    loader = _details(report).get("loader") or {}
    if (
        loader.get("iterable")
        or loader.get("batches") == 1
        or any(each.code == "workers-unsuited" for each in report.findings)
    ):
        return "Prepare the samples once, before the loop."
    if "--workers" in report.label.split():
        return "Prepare the samples once before the loop, or raise --workers if loading waits for a disk or a network."
    return f"Add --workers {max(4, 2 * loader.get('workers', 0))}."


def time(report: Report) -> View:
    """The parts of a step, the lines that wait for the device, and whether launching kernels is the limit."""
    title = heading(f"Time of one step, {report.precision} on {report.device}")
    if not report.time_ms:
        return card(
            title, paragraph("No step was timed. Run a loop of at least four steps under %%amp first.")
        )
    rows = [
        (part, units.milliseconds(report.time_ms[part]), units.percent(_share(report, part)), muted(meaning))
        for part, meaning in _MEANINGS.items()
    ]
    tokens, steps = _details(report).get("tokens_per_second"), _details(report).get("steps")
    figures = [
        ("mean step", units.milliseconds(sum(report.time_ms.values()))),
        ("samples/s", units.rate(report.samples_per_second)),
        ("tokens/s", units.rate(tokens)),
        ("steps measured", f"{steps:,}" if steps else ""),
    ]
    on_host = "These are Python's times. This device runs behind it, so its work shows in the part that waits for it."
    return card(
        title,
        stats(figures),
        bar(report),
        table(("part", "time", "share", ""), rows, right=["time", "share"]),
        paragraph(muted(on_host if _details(report).get("on_host") else "")),
        callout("Time", advice(report)) if advice(report) else View(),
        finding_list(each for each in report.findings if each.code.startswith("workers-")),
        _waits(report),
        section("Launching kernels", paragraph(_launching(report))),
    )


def _waits(report: Report) -> View:
    title = "Lines that wait for the device"
    sampled = report.details.get("sampled_step")
    if sampled is None:
        return section(title, paragraph("Not known: no whole step ran uncompiled, with its ops in view."))
    if not sampled["waits"]:
        return section(title, paragraph("None in the sampled step."))
    rows = [
        (
            join(f"line {wait['line']}", muted(f"in {wait['function']}") if wait["function"] else ""),
            code(units.shorten(wait["source"], 70)),
            wait["reason"],
            f"{wait['times']:,}",
        )
        for wait in sampled["waits"]
    ]
    remark = (
        "On a CPU these cost nothing, but on a GPU each would wait."
        if report.device == "cpu"
        else "Each stops Python until the device has caught up."
    )
    return section(
        title,
        table(("where", "code", "why", "times a step"), rows, right=["times a step"]),
        paragraph(muted(f"{remark} Keep sums as tensors, and read them every few steps.")),
    )


def _launching(report: Report) -> str:
    cure = "16 bits will not speed that up. Use a larger batch, or try --compile and --fused."
    keeps_up = _details(report).get("device_keeps_up")
    if keeps_up:
        return f"The step is bound by launching kernels: the device finishes them as fast as Python sends them. {cure}"
    if keeps_up is not None:
        return (
            "The step is not bound by launching kernels: Python runs ahead of the device in the forward pass."
        )
    return ""
