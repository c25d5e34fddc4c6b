"""The graph of one step on XLA: its ops by dtype, its converts, and each module's forward ops."""

from collections.abc import Mapping, Sequence
from typing import Any

from amp_nb.spec.report import Report
from amp_nb.views import units
from amp_nb.views.blocks import (
    Piece,
    View,
    card,
    code,
    dtype_badge,
    finding_list,
    heading,
    join,
    listing,
    muted,
    paragraph,
    section,
    stats,
    strong,
    table,
)

Rows = Sequence[Mapping[str, Any]]
MAX_ROWS = 80
MAX_CHARACTERS = 2_000_000  # of HLO in one output; more makes a notebook slow to open
_PRODUCTS = ("dot", "convolution")
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_RULES = {
    "bf16": ("lower to bf16", "bfloat16"),
    "fp32": ("run in fp32", "float32"),
    "widest": ("use the widest input", None),
    "kept": ("stay off, by --keep-fp32", None),
    None: ("leave alone", None),
}


def hlo(report: Report) -> View:
    """What `%amp hlo` shows."""
    summary = report.details.get("hlo")
    if not report.hlo or not summary:
        return card(heading("HLO"), paragraph(_why_none(report)))
    step = "training" if summary["trains"] else "evaluation"
    return card(
        heading(f"HLO of one {step} step, {report.precision} on {report.device}", "before optimisation"),
        _totals(report, summary),
        finding_list(each for each in report.findings if each.code.startswith(("xla-", "tpu-"))),
        section("Ops by dtype", _ops(summary["ops"]), aside="without those that only move data"),
        section("Converts", _converts(summary["converts"])),
        section("Forward ops by module", *_forward(summary["forward"], summary["autocast"])),
        _full_text(report.hlo),
    )


def _why_none(report: Report) -> str:
    if report.device == "xla":
        return "The last run traced no model call and no backward pass. Run a loop under %%amp first."
    return (
        f"Only XLA has HLO, and the last run was on {report.device}. "
        "Use %amp ops here, or run the cell with --device xla and its model on amp_nb.device()."
    )


def _totals(report: Report, summary: Mapping[str, Any]) -> View:
    products = [row for row in summary["ops"] if row["op"] in _PRODUCTS]
    lowered = sum(row["count"] for row in products if row["dtype"].endswith("float16"))
    total = sum(row["count"] for row in products)
    return stats(
        [
            ("products in 16 bits", f"{lowered:,} of {total:,}" if total else ""),
            ("converts", f"{sum(row['count'] for row in summary['converts']):,}"),
            ("graphs compiled", "" if report.compiles is None else f"{report.compiles:,}"),
        ]
    )


def _ops(rows: Rows) -> View:
    columns = (*_FLOATS, "other")
    counts: dict[str, dict[str, int]] = {}
    for row in sorted(rows, key=lambda row: row["op"] not in _PRODUCTS):
        by_dtype = counts.setdefault(row["op"], dict.fromkeys(columns, 0))
        by_dtype[row["dtype"] if row["dtype"] in _FLOATS else "other"] += row["count"]
    body: list[list[Piece]] = [
        [code(op), *(f"{n:,}" if n else "" for n in by_dtype.values())] for op, by_dtype in counts.items()
    ]
    return table(("op", *columns), body, right=columns)


def _converts(rows: Rows) -> View:
    body: list[list[Piece]] = [
        [dtype_badge(row["from"]), dtype_badge(row["to"]), f"{row['count']:,}"] for row in rows
    ]
    return table(("from", "to", "count"), body, right=["count"])


def _forward(rows: Rows, autocast: bool) -> tuple[View, ...]:
    if not rows:
        advice = (
            "No op carries a module's name. torch_xla gives names only if XLA_HLO_DEBUG=1 at its first graph, "
            "and none inside torch.compile. Restart the kernel and call amp_nb.device() before using XLA."
        )
        return (paragraph(muted(advice)),)
    # A long list keeps the ops that went against their rule.
    ranked = sorted(range(len(rows)), key=lambda i: not (autocast and _differs(rows[i])))
    body = [_forward_row(rows[i], autocast) for i in sorted(ranked[:MAX_ROWS])]
    rest = f"{units.counted(len(rows) - MAX_ROWS, 'more op')} in amp_nb.last_report().details['hlo']."
    return (
        table(("module", "type", "op", "ran in", "autocast was to"), body),
        paragraph(muted(rest if len(rows) > MAX_ROWS else "")),
    )


def _differs(row: Mapping[str, Any]) -> bool:
    meant = _RULES[row["rule"]][1]
    return meant is not None and meant not in row["dtypes"]


def _forward_row(row: Mapping[str, Any], autocast: bool) -> tuple[Piece, ...]:
    rule = _RULES[row["rule"]][0]
    meant = strong(f"{rule}, and did not") if _differs(row) else rule if row["rule"] else muted(rule)
    return (
        code(units.shorten(row["module"], 60)),
        muted(units.shorten(row["type"], 40)),
        code(row["op"]),
        join(*map(dtype_badge, row["dtypes"])),
        meant if autocast else "",
    )


def _full_text(text: str) -> View:
    label = f"Full text, {units.counted(len(text.splitlines()), 'line')}"
    where = "print(amp_nb.last_report().hlo)"
    shown = text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}\n… {where} shows the rest."
    opener = f'<summary style="cursor:pointer;margin:6px 0">{label}</summary>'
    return View(f"{label}: {where}", f"<details>{opener}{listing(shown).html}</details>")
