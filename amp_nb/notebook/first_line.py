"""Turns the `%%amp` line into a call, so that IPython runs the body as it runs any cell.

A cell magic that runs its own body shifts traceback lines, breaks top-level await, and reports an error or
Stop as success, so that Run All goes on.
"""

import ast
import linecache
import re
import sys
import textwrap
import traceback
from collections.abc import Mapping

from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import Command, parse, without_comment

BEGIN = 'get_ipython().magics_manager.registry["AmpMagics"].begin'
_MAGIC = re.compile(r"%%amp(?:\s+(.*?))?\s*$", re.DOTALL)
_VARIABLE = re.compile(r"\{(\w+)\}|\$(\w+)")


def runs_in_place(command: Command) -> bool:
    """Whether the body runs once, in this process."""
    return command.verb in (None, "debug") and command.request(STATE.default).nproc == 1


def has_code(lines: list[str]) -> bool:
    return any(map(_is_code, lines))


def rewrite(lines: list[str], variables: Mapping[str, object]) -> list[str]:
    """An input transformer. Whatever it leaves alone reaches the ordinary cell magic."""
    first = next((index for index, line in enumerate(lines) if _is_code(line)), 0)
    match = _MAGIC.match(lines[first]) if lines else None
    if not match:
        return lines
    arguments, body = match[1] or "", lines[first + 1 :]
    first_code = next(filter(_is_code, body), "%%")
    if first_code.lstrip().startswith("%%") or _inside_another_magic() or not _in_place(arguments, variables):
        return lines[first:]  # IPython finds a cell magic on the first line only
    if first_code[0] in " \t":
        body = textwrap.dedent("".join(body)).splitlines(keepends=True)
    return [*lines[:first], f"{BEGIN}({arguments!r})\n", *body]


def show_as_typed(filename: str, number: int) -> None:
    """Put the magic back in the source that tracebacks show: as a comment, so that the source still parses."""
    lines = linecache.getlines(filename)
    if number <= len(lines) and lines[number - 1].startswith(BEGIN):
        arguments = ast.literal_eval(lines[number - 1].removeprefix(BEGIN))
        lines[number - 1] = f"# %%amp {arguments}".rstrip() + "\n"


def _is_code(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith("#")


def _inside_another_magic() -> bool:
    """`%%time` and its kin run the text themselves, so the end of the cell is not the end of the body."""
    stack = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name in ("run_cell_magic", "run_line_magic") for frame, _ in stack)


def _in_place(arguments: str, variables: Mapping[str, object]) -> bool:
    # A transformer may be called many times, so it looks up plain names and evaluates nothing.
    words = _VARIABLE.sub(
        lambda found: str(variables.get(found[1] or found[2], found[0])), without_comment(arguments)
    )
    try:
        return runs_in_place(parse(words))
    except AmpError:
        return (
            "{" in words
            and not re.search(r"\b(compare|tune|export|nproc)\b", words)
            and STATE.default.nproc == 1
        )
