"""The dtypes that modules computed: grouped by layer type, and as a tree with repeated blocks folded."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest

from amp_nb.spec.report import ModuleRecord, Report
from amp_nb.views import cures, units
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
    strong,
    table,
)

MAX_ROWS = 80
MAX_TYPES = 8
MAX_PERIOD = 8  # the longest run of siblings that is recognised as a repeating block
MIN_FOLDED = 3  # folding that hides fewer rows is harder to read than the rows


@dataclass
class _Node:
    record: ModuleRecord
    label: str
    note: str  # why it computes in fp32
    children: list["_Node"] = field(default_factory=list)
    shape: int = 0  # equal for modules that differ only in the numbers in their own name
    size: int = 1


@dataclass(frozen=True)
class _Row:
    cells: tuple[Piece, ...]
    covers: int  # how many modules it stands for


def _layers_by_dtype(modules: Sequence[ModuleRecord]) -> list[View]:
    """A line for each dtype, with the layer types that computed it."""
    groups: dict[str, Counter[str]] = {}
    # MultiheadAttention has a child that it never calls, so it counts as a layer too.
    neighbours = zip_longest(modules, modules[1:])
    layers = (each for each, after in neighbours if each.leaf or after is None or not _contains(each, after))
    for (dtype, kind), count in Counter((each.dtype, each.type) for each in layers).items():
        groups.setdefault(dtype, Counter())[kind] = count
    lines = []
    for dtype in sorted(groups, key=lambda name: ("float16" not in name, name)):
        types = groups[dtype]
        names = [
            units.shorten(kind, 40) + (f" ×{n:,}" if n > 1 else "")
            for kind, n in types.most_common(MAX_TYPES)
        ]
        if len(types) > MAX_TYPES:
            names.append(f"and {units.counted(len(types) - MAX_TYPES, 'more type')}")
        lines.append(join(dtype_badge(dtype or "no tensor"), ", ".join(names)))
    return lines


def dtypes(report: Report) -> View:
    """Every module's parameter, input and output dtypes."""
    title = f"Module dtypes, {report.precision} on {report.device}"
    if not report.modules:
        advice = "No module was called in this run. For plain tensor code, see %amp ops."
        return card(heading(title), paragraph(advice))
    rows = list(islice(_rows(_tree(report), depth=0, copies=1), MAX_ROWS))
    left_out = len(report.modules) - sum(row.covers for row in rows)
    rest = f"{units.counted(left_out, 'more module')} not shown. amp_nb.last_report().modules has them all."
    return card(
        heading(title, units.counted(len(report.modules), "module")),
        *map(paragraph, _layers_by_dtype(report.modules)),
        table(("module", "type", "parameters", "input", "output", ""), [row.cells for row in rows]),
        paragraph(muted(rest if left_out else "")),
    )


def _tree(report: Report) -> list[_Node]:
    records = cures.records_by_name(report) if report.cures or report.protected else {}
    notes = {records.get(each.module): f"fp32 for {each.reason}" for each in report.protected}
    notes |= {records.get(each.module): cures.change_of([each]) for each in report.cures}
    roots: list[_Node] = []
    nodes: list[_Node] = []
    path: list[_Node] = []
    for record in report.modules:
        # Names decide, as well as depth: a container that is never called, like ModuleList, has no record.
        while path and not _contains(path[-1].record, record):
            path.pop()
        parent = path[-1].record.name if path else ""
        label = record.name[len(parent) + 1 :] if parent else record.name
        node = _Node(record, label or record.model or "model", notes.get(record, ""))
        (path[-1].children if path else roots).append(node)
        path.append(node)
        nodes.append(node)
    shapes: dict[object, int] = {}
    for node in reversed(nodes):
        record = node.record
        inside = tuple((child.label, child.shape) for child in node.children)
        key = (re.sub(r"\d+", "#", node.label), record.type, _dtypes(record), node.note, inside)
        node.shape = shapes.setdefault(key, len(shapes))
        node.size += sum(child.size for child in node.children)
    return roots


def _contains(outer: ModuleRecord, inner: ModuleRecord) -> bool:
    below = outer.model == inner.model and outer.depth < inner.depth
    return below and (not outer.name or inner.name.startswith(outer.name + "."))


def _dtypes(record: ModuleRecord) -> tuple[str | None, ...]:
    return record.param_dtype, record.input_dtype, record.dtype


def _rows(siblings: list[_Node], depth: int, copies: int) -> Iterator[_Row]:
    start = 0
    while start < len(siblings):
        period, repeats = _repetition(siblings, start)
        block, last = siblings[start : start + period], siblings[start + period * repeats - 1]
        span = _span(block[0].label, last.label)
        if period == 1:
            yield _module_row(block[0], span if repeats > 1 else block[0].label, depth, copies, repeats)
            yield from _rows(block[0].children, depth + 1, copies * repeats)
        else:
            yield _Row((_name(span, depth, repeats), muted(f"{period} modules, repeated")), covers=0)
            yield from _rows(block, depth + 1, copies * repeats)
        start += period * repeats


def _repetition(siblings: list[_Node], start: int) -> tuple[int, int]:
    """The length of the block that repeats from `start`, and how often it stands."""
    best, most_hidden = (1, 1), MIN_FOLDED - 1
    for period in range(1, MAX_PERIOD + 1):
        end = start + period
        while end < len(siblings) and siblings[end].shape == siblings[end - period].shape:
            end += 1
        repeats = (end - start) // period
        hidden = (repeats - 1) * sum(node.size for node in siblings[start : start + period])
        if hidden > most_hidden:
            best, most_hidden = (period, repeats), hidden
    return best


def _span(first: str, last: str) -> str:
    """blocks.0 and blocks.11 give blocks.0–11."""
    stem = first.rstrip("0123456789")
    return f"{first}–{last[len(stem) :]}" if stem == last.rstrip("0123456789") else f"{first} … {last}"


def _module_row(node: _Node, label: str, depth: int, copies: int, repeats: int) -> _Row:
    cells = (_name(label, depth, repeats), units.shorten(node.record.type, 40))
    return _Row((*cells, *map(dtype_badge, _dtypes(node.record)), node.note), covers=copies * repeats)


def _name(label: str, depth: int, repeats: int) -> View:
    name = join(code(units.shorten(label, 48)), strong(f"×{repeats:,}") if repeats > 1 else "")
    indent = min(depth, 12)
    return View(
        "  " * indent + name.text, f'<span style="white-space:nowrap">{"&emsp;" * indent}{name.html}</span>'
    )
