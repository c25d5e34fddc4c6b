"""What is known about one non-finite result, and how it is put into words."""

from dataclasses import dataclass, field
from typing import Any

import torch

from amp_nb.core.context import Context
from amp_nb.core.naming import Line, Names, describe_line, number, type_name
from amp_nb.diagnose.search import Remedy
from amp_nb.diagnose.trace import Origin, Site
from amp_nb.state.containers import short_name

PRECISION, NOT_PRECISION, UNKNOWN = "precision", "not-precision", "unknown"
CODES = {PRECISION: "overflow", NOT_PRECISION: "not-precision", UNKNOWN: "non-finite"}
DEBUG_ADVICE = "Run the cell from the start under %%amp debug, which checks every step and names the op."
TRY_FP32 = "Run the cell in fp32 to see whether precision is the cause."


@dataclass
class Fault:
    verdict: str
    cause: str  # whole sentences
    advice: str
    facts: dict[str, Any] = field(default_factory=dict)  # module, type, op, line, source, value, limit
    cures: list[str] = field(default_factory=list)  # options that cure it, each on its own
    remedies: tuple[Remedy, ...] = ()  # what amp_nb can apply by itself


def locate(run: Context, site: Site, call_line: Line | None = None) -> tuple[str, dict[str, Any]]:
    """A site in words, such as "addmm in head (Linear) on line 7", and as facts."""
    facts = {"op": site.op, "module": None, "type": None, **describe_line(run, site.line or call_line)}
    if facts["line"] is None and call_line is not None and call_line[0] == run.cell.filename:
        facts["line"] = call_line[1]
        facts["where"] += f", called from line {call_line[1]},"
    words = "the cast" if site.op == "cast" else site.op
    if site.modules:
        names = Names(run, site.modules[0])
        module = next(each for each in reversed(site.modules) if each in names)
        facts.update(module=names.path(module), type=type_name(module))
        words += f" in {names.label(module)}"
    return f"{words} on {facts['where']}" if facts["where"] else words, {
        **facts,
        "where": facts["where"].rstrip(","),
    }


def describe(run: Context, origin: Origin, call_line: Line | None = None) -> tuple[str, dict[str, Any]]:
    """What an op did, as a sentence without its full stop, and as facts."""
    where, facts = locate(run, origin.site, call_line)
    dtype, limit = short_name(origin.dtype), torch.finfo(origin.dtype).max
    facts.update(dtype=dtype, limit=limit, value=origin.in_fp32, result=origin.kind)
    where = f"the gradient of {where}" if origin.backward else where
    if origin.overflowed:
        assert origin.in_fp32 is not None
        verb = "is given" if origin.site.op == "cast" else "reaches"
        return f"{where} {verb} {number(origin.in_fp32)}, beyond {dtype}'s limit of {number(limit)}", facts
    return f"{where} gives {origin.kind}", facts
