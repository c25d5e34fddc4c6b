"""Why the last run went non-finite or did not learn, and what cures it."""

from collections.abc import Mapping
from typing import Any

from amp_nb.spec.report import Report
from amp_nb.views import units
from amp_nb.views.blocks import (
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

_VERDICTS = {
    "precision": ("precision", "red"),
    "not-precision": ("not precision", "amber"),
    "unknown": ("cause not found", "grey"),
}
_EXPLAINED = ("overflow", "not-precision", "non-finite")


def why(report: Report) -> View:
    faults = report.details.get("why", {}).get("faults", ())
    others = [each for each in report.warnings if not (faults and each.code in _EXPLAINED)]
    title = heading("Why", f"{report.precision} on {report.device}, {units.counted(report.steps, 'step')}")
    if not faults:
        return card(title, paragraph(_all_clear(report)), finding_list(others))
    return card(title, *(_fault(report, each) for each in faults), section("Also", finding_list(others)))


def _all_clear(report: Report) -> str:
    text = "No loss or model output was seen to be NaN or infinite."
    if report.skipped_steps and not any(each.code == "many-skipped-steps" for each in report.findings):
        text += f" The loss scale cost {units.counted(report.skipped_steps, 'skipped step')}, and a few are normal."
    return text + ("" if report.warnings else " To measure each layer, run the cell under %%amp debug.")


def _fault(report: Report, fault: Mapping[str, Any]) -> View:
    module = fault.get("module")
    rows = [
        (
            "module",
            module and join(code(module), muted(f"({fault['type']})") if fault["type"] != module else ""),
        ),
        ("op", code(fault.get("op") or "")),
        (fault.get("where") or "line", code(fault.get("source") or "")),
        ("value", _against_limit(fault)),
    ]
    lines = (arguments(f"%%amp {_with_cure(report, cure)}") for cure in fault["cures"])
    return stack(
        paragraph(badge(*_VERDICTS[fault["verdict"]]), fault["headline"], fault["cause"]),
        pairs((label, value or "") for label, value in rows),
        callout("Cure", fault["advice"], "green"),
        pairs(("or" if index else "run with", line) for index, line in enumerate(lines)),
    )


def _against_limit(fault: Mapping[str, Any]) -> str:
    value, limit = fault.get("value"), fault.get("limit")
    if value is None or limit is None or value <= limit:
        return fault.get("result") or ""
    return f"{units.number(value)}, which is {value / limit:.3g}× {fault['dtype']}'s limit of {units.number(limit)}"


def _with_cure(report: Report, cure: str) -> str:
    """The run's own arguments with more options, or with another precision."""
    precision, _, options = (report.label or report.precision).partition(" ")
    return " ".join(filter(None, [precision, options, cure] if cure.startswith("--") else [cure, options]))
