"""The ops of the sampled step, and what autocast did to each."""

from amp_nb.spec.report import OpRecord, OpTotals, Report
from amp_nb.views import units
from amp_nb.views.blocks import (
    Piece,
    View,
    card,
    code,
    dtype_badge,
    heading,
    join,
    muted,
    paragraph,
    section,
    stats,
    strong,
    table,
)

MAX_ROWS = 50  # for each phase
_ACTIONS = ("lowered", "kept in fp32", "promoted", "cast")
_HEADERS = ("op", "count", "in", "out", "autocast")


def ops(report: Report) -> View:
    """Each op of one step, forward and backward, with its count and dtypes."""
    title = heading(f"Ops of one pass, {report.precision} on {report.device}")
    incomplete = "Some ops are missing here: the pass was too long to watch, or they could not be inspected."
    if not report.ops:
        advice = "No step was sampled in this run. Run a training or evaluation loop under %%amp first."
        return card(title, paragraph(advice))
    phases = sorted(dict.fromkeys(op.phase for op in report.ops), key=lambda phase: phase != "forward")
    return card(
        title,
        _totals(report.op_totals),
        paragraph(muted(incomplete if report.details.get("ops_incomplete") else "")),
        *(_phase(phase, [op for op in report.ops if op.phase == phase]) for phase in phases),
    )


def _totals(totals: OpTotals | None) -> View:
    if totals is None:
        return View()
    return stats(
        [
            ("matmul and conv work", units.flops(totals.flops) if totals.flops else ""),
            ("in 16 bits", units.percent(totals.share_16bit)),
            ("casts", f"{totals.casts:,}"),
            ("saved for backward", units.size(totals.saved_bytes)),
        ]
    )


def _phase(phase: str, records: list[OpRecord]) -> View:
    # What autocast touched comes first, so that a long list loses only the ops that it left alone.
    ranked = sorted(
        records, key=lambda op: _ACTIONS.index(op.action) if op.action in _ACTIONS else len(_ACTIONS)
    )
    left_out = len(ranked) - MAX_ROWS
    rest = f"{units.counted(left_out, 'more op')} not shown. amp_nb.last_report().ops has them all."
    return section(
        phase.capitalize(),
        table(_HEADERS, map(_row, ranked[:MAX_ROWS]), right=["count"]),
        paragraph(muted(rest if left_out > 0 else "")),
        aside=units.counted(sum(op.count for op in records), "call"),
    )


def _row(op: OpRecord) -> tuple[Piece, ...]:
    return (
        join(code(units.shorten(op.op, 60)), muted(f"line {op.line}") if op.line is not None else ""),
        f"{op.count:,}",
        join(*map(dtype_badge, dict.fromkeys(op.inputs))),
        dtype_badge(op.dtype),
        _action(op),
    )


def _action(op: OpRecord) -> Piece:
    if op.action in _ACTIONS[:3]:
        return strong(op.action)
    # Autocast is off in backward, where each op follows the dtypes of the forward pass.
    return muted(op.action) if op.phase == "forward" else ""
