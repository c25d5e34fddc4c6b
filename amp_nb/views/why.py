"""Why the last run went non-finite or did not learn, what its fp32 check found, and what cures it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from amp_nb.spec.findings import Finding
from amp_nb.spec.report import Report
from amp_nb.views import units
from amp_nb.views.blocks import (
    Piece,
    View,
    arguments,
    badge,
    callout,
    card,
    code,
    finding_list,
    heading,
    join,
    muted,
    pairs,
    paragraph,
    section,
    stack,
)
from amp_nb.views.cures import change_lines, pinning_options

MAX_CURES = 12
_VERDICTS = {
    "precision": ("precision", "red"),
    "not-precision": ("not precision", "amber"),
    "unknown": ("cause not found", "grey"),
}
_EXPLAINED = ("overflow", "not-precision", "non-finite")
_CHECK_TINTS = {"passed": "green", "cured": "blue", "failed": "red"}
_POINTS_HERE = re.compile(r"(?<=\.) [^.]*%amp why[^.]*\.")  # a sentence, and not a message's first


def why(report: Report) -> View:
    faults = report.details.get("why", {}).get("faults", ())
    others = finding_list(
        replace(each, message=_POINTS_HERE.sub("", each.message))
        for each in report.warnings
        if not (faults and each.code in _EXPLAINED) and each is not _warning_of_check(report)
    )
    title = heading("Why", f"{report.precision} on {report.device}, {units.counted(report.steps, 'step')}")
    if not faults:
        return card(title, paragraph(_all_clear(report)), _check(report), cures(report), others)
    explained = (_fault(report, each) for each in faults)
    return card(title, *explained, _check(report), cures(report), section("Also", others))


def cures(report: Report) -> View:
    """What amp_nb changed by itself during the run, and the line that asks for the same from the start."""
    options = " ".join(pinning_options(report))
    pinned = arguments(f"%%amp {_with_cure(report, options)}") if options else ""
    changes = map(paragraph, change_lines(report, MAX_CURES))
    return section("Cures", *changes, pairs([("pin with", pinned)]), aside="applied during the run")


def _check(report: Report) -> View:
    check = report.check
    if not check.message:
        return View()
    warning = _warning_of_check(report)
    message = f"{check.status}: {warning.message}" if warning else check.message
    return paragraph(badge("fp32 check", _CHECK_TINTS.get(check.status, "grey")), message)


def _warning_of_check(report: Report) -> Finding | None:
    """The one that repeats the check's line, and adds its advice."""
    failure = report.check.message.removeprefix("failed: ")
    return next((each for each in report.warnings if failure and each.message.startswith(failure)), None)


def _all_clear(report: Report) -> str:
    text = "No loss or model output was seen to be NaN or infinite."
    if report.cures:
        text = "With the cures below, no loss or model output was seen to be NaN or infinite."
    if report.skipped_steps and not any(each.code == "many-skipped-steps" for each in report.findings):
        text += f" The loss scale cost {units.counted(report.skipped_steps, 'skipped step')}, and a few are normal."
    if report.warnings or "debug" in report.details:
        return text
    return f"{text} To measure each layer, run the cell under %%amp debug."


def _fault(report: Report, fault: Mapping[str, Any]) -> View:
    module = fault.get("module")
    rows = [
        (
            "module",
            module and join(code(module), muted(f"({fault['type']})") if fault["type"] != module else ""),
        ),
        ("op", code(fault.get("op") or "")),
        *_place(fault.get("where") or "line", fault.get("source") or ""),
        ("value", _against_limit(fault)),
    ]
    lines = (arguments(f"%%amp {_with_cure(report, cure)}") for cure in fault["cures"])
    return stack(
        paragraph(badge(*_VERDICTS[fault["verdict"]]), fault["headline"], fault["cause"]),
        pairs((label, value or "") for label, value in rows),
        callout("Cure", fault["advice"], "green"),
        pairs(("or" if index else "run with", line) for index, line in enumerate(lines)),
    )


def _place(where: str, source: str) -> list[tuple[str, Piece]]:
    """Only "line 15" is a label. A label never wraps, so a long one would push the values out of view."""
    line, _, elsewhere = where.partition(" of ")
    line, _, caller = line.partition(", ")
    return [(line, code(source)), ("in" if elsewhere else "", elsewhere or caller)]


def _against_limit(fault: Mapping[str, Any]) -> str:
    value, limit = fault.get("value"), fault.get("limit")
    if value is None or limit is None or value <= limit:
        return fault.get("result") or ""
    return f"{units.number(value)}, which is {value / limit:.3g}× {fault['dtype']}'s limit of {units.number(limit)}"


def _with_cure(report: Report, cure: str) -> str:
    """The run's own arguments with more options, or with another precision."""
    precision, _, options = (report.label or report.precision).partition(" ")
    return " ".join(filter(None, [precision, options, cure] if cure.startswith("--") else [cure, options]))
