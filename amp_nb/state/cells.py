"""Describes the code that a run covers: a cell, a with block or a function."""

import dis
import hashlib
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

_MAGIC_LINE = re.compile(r"# %%amp|get_ipython\(\)\.magics_manager")
_OWN_REFERENCES = 3  # the frame's, a variable's, and getrefcount's argument


@dataclass(frozen=True)
class Cell:
    """The code that a run covers."""

    variables: Callable[[], Mapping[str, Any]] = dict
    source: str = ""
    filename: str = ""  # as in tracebacks
    digest: str | None = None


def describe_cell(variables: Callable[[], Mapping[str, Any]], source: str, filename: str) -> Cell:
    # The magic's own line is left out: runs that differ only there are runs of the same cell.
    code = "\n".join(line for line in source.splitlines() if line.strip() and not _MAGIC_LINE.match(line))
    digest = hashlib.sha256(code.encode(errors="replace")).hexdigest()[:12]
    return Cell(variables, source, filename, digest if code else None)


def covered_source(cell: Cell) -> str:
    """For a `with` block, the source is its line number and then its whole file."""
    number, _, text = cell.source.partition("\n")
    lines = text.splitlines()[int(number) - 1 :] if number.isdecimal() else []
    if not lines:
        return cell.source
    depth = len(lines[0]) - len(lines[0].lstrip())
    return "\n".join(takewhile(lambda line: not line[: depth + 1].strip(), lines[1:]))


def cell_of_frame(frame: FrameType) -> Cell:
    filename = frame.f_code.co_filename
    source = f"{frame.f_lineno}\n" + "".join(linecache.getlines(filename))

    return describe_cell(lambda: {**frame.f_globals, **_locals_of(frame)}, source, filename)


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading a function's variables refills the very dict that `locals()` gave it."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if _calls_locals(code):
        return {}
    shared = frame.f_locals
    found = dict(shared)
    # The frame keeps that dict, and with it every model that is later deleted. A debugger may be using it too.
    if frame.f_trace is None and sys.getrefcount(shared) <= _OWN_REFERENCES:
        shared.clear()
    return found


@lru_cache(maxsize=16)
def _calls_locals(code: CodeType) -> bool:
    instructions = dis.get_instructions(code) if "locals" in code.co_names else ()
    return any(each.opname == "LOAD_GLOBAL" and each.argval == "locals" for each in instructions)


def cell_of_function(function: Callable[..., Any]) -> Cell:
    plain = inspect.unwrap(getattr(function, "func", function))
    try:
        source = inspect.getsource(plain)
    except (OSError, TypeError):
        source = ""

    def variables() -> dict[str, Any]:
        found = dict(getattr(plain, "__globals__", {}))
        if hasattr(plain, "__self__"):
            found.update(getattr(plain.__self__, "__dict__", {}), self=plain.__self__)
        code = getattr(plain, "__code__", None)
        for name, cell in zip(
            getattr(code, "co_freevars", ()), getattr(plain, "__closure__", None) or (), strict=False
        ):
            try:
                found[name] = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        return found

    return describe_cell(variables, source, getattr(getattr(plain, "__code__", None), "co_filename", ""))
