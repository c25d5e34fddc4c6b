"""Names for modules and source lines, as the cell's author knows them."""

import linecache
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from torch import nn

from amp_nb.backends.host import ipython_shell
from amp_nb.compat.compiler import unwrapped
from amp_nb.compat.modules import MODULE_CALL
from amp_nb.compat.stack import frames
from amp_nb.core.context import Context
from amp_nb.core.patterns import matches
from amp_nb.state.models import named_modules
from amp_nb.state.sources import is_users_file

Line = tuple[str, int]  # a file name and a line number
MAX_SPELLED_OUT = 3
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)|^\d+(?=\.)")


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def has_users_lines(filename: str) -> bool:
    return filename != "<string>" and is_users_file(filename)


def users_line(until: str | None = None) -> Line | None:
    """The innermost line of the user's own code that is running, inside any function called `until`."""
    for frame in frames():
        if frame.f_code.co_name == until:
            break
        if has_users_lines(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
    return None


def running_modules() -> list[nn.Module]:
    """The modules whose calls are under way on this thread, outermost first."""
    called = [frame.f_locals.get("self") for frame in frames() if frame.f_code.co_name == MODULE_CALL]
    return [module for module in reversed(called) if isinstance(module, nn.Module)]


def describe_line(run: Context, line: Line | None) -> dict[str, Any]:
    """`line` is a number only when it lies in the cell itself."""
    if line is None:
        return {"line": None, "where": "", "source": ""}
    filename, row = line
    here = filename == run.cell.filename
    is_file = os.path.isfile(filename) and "ipykernel_" not in filename
    elsewhere = os.path.basename(filename) if is_file else _name_of_cell(filename)
    return {
        "line": row if here else None,
        "where": f"line {row}" if here else f"line {row} of {elsewhere}",
        "source": linecache.getline(filename, row).strip()[:200],
    }


def _name_of_cell(filename: str) -> str:
    """By its number where IPython keeps that, and otherwise by its first line."""
    compiler = getattr(ipython_shell(), "compile", None)
    if compiler is not None and hasattr(compiler, "format_code_name"):  # from IPython 8
        _, label = compiler.format_code_name(filename) or (None, None)
        if label:
            return f"cell {label}"
    lines = (each.strip() for each in linecache.getlines(filename))
    first = next((each for each in lines if each and not each.startswith(("#", "get_ipython()"))), None)
    return f'the earlier cell that starts "{first[:40]}"' if first else "an earlier cell"


class Names:
    """Names the modules inside one outermost module."""

    def __init__(self, run: Context, outermost: nn.Module) -> None:
        self._run, self._outermost = run, outermost
        place = run.models.place(outermost)
        self._variable = place.variable
        self._tree = list(named_modules(place.owner))
        self._paths = {id(each): path for path, each in self._tree}
        self._others = [each for each in run.models.with_weights() if id(each) not in self._paths]

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._paths

    def path(self, module: nn.Module) -> str:
        """Led by the model's variable when the run has several models."""
        if module not in self:
            return type_name(module)
        path = self._paths[id(module)]
        return f"{self._variable}.{path}".rstrip(".") if self._others or not path else path

    def label(self, module: nn.Module) -> str:
        path, kind = self.path(module), type_name(module)
        path = f"{self._variable}.{path}" if path[0].isdigit() else path  # a bare 0 does not read as a name
        return kind if path == kind else f"{path} ({kind})"

    def pattern(self, module: nn.Module) -> str:
        """What --keep-fp32 takes to mean this module, and if possible no other."""
        path = self.path(module)
        if module not in self:
            return path
        spellings = [path, f"{self._variable}.{path}"]
        exact = (each for each in spellings if self._meant_by(each) == {id(unwrapped(module))})
        return next(exact, type_name(module))

    def patterns(self, modules: Sequence[nn.Module]) -> list[str]:
        """One each, except that numbered siblings become a glob if they are many, or all that it means."""
        groups: dict[str, list[nn.Module]] = {}
        for module in dict.fromkeys(modules):
            groups.setdefault(_INDEX.sub("*", self.path(module)), []).append(module)
        spelled = []
        for first, *others in groups.values():
            glob = _INDEX.sub("*", own := self.pattern(first))
            meant = {id(unwrapped(each)) for each in (first, *others)}
            is_glob = len(others) >= MAX_SPELLED_OUT or (others and self._meant_by(glob) == meant)
            spelled += [self._shortened(glob)] if is_glob else [own, *map(self.pattern, others)]
        return list(dict.fromkeys(spelled))

    def _shortened(self, glob: str) -> str:
        """`layers.*.norm` for `base_model.model.model.layers.*.norm`, if that means the same."""
        short = re.sub(r"^(\w+\.)+(?=\w+\.\*\.)", "", glob)
        return short if short != glob and self._meant_by(short) == self._meant_by(glob) else glob

    def _meant_by(self, pattern: str) -> set[int]:
        return {id(unwrapped(each)) for _, each in matches(self._run, self._outermost, pattern)}


def type_name(module: nn.Module) -> str:
    return type(unwrapped(module)).__name__


def keep_options(patterns: Sequence[str]) -> str:
    words = (each if re.fullmatch(r"[\w.*]+", each) else shlex.quote(each) for each in patterns)
    return " ".join(f"--keep-fp32 {word}" for word in words)
