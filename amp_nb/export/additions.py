"""The code that an export writes above and below the cell's own."""

import ast
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import count
from string import Template
from typing import Any

import torch

from amp_nb.export.source import Source
from amp_nb.spec.plan import Plan

_END_WITH_THE_CELL = '''\
def end_with_the_cell(result):
    """In a notebook, the changes to torch end with the cell, even if it fails."""
    get_ipython().events.unregister("post_run_cell", end_with_the_cell)
    $changes.close()

if "get_ipython" in globals():
    get_ipython().events.register("post_run_cell", end_with_the_cell)
'''


class Additions:
    def __init__(self, source: Source, plan: Plan, namespace: Mapping[str, Any]) -> None:
        self.imports: set[str] = set()  # names of modules
        self.setup: list[str] = []  # paragraphs, which come after the definitions
        self.ending: list[str] = []
        self.notes: list[str] = []
        self._source, self._namespace = source, namespace
        self._values = {"device": plan.device, "dtype": plan.dtype}
        self._definitions: dict[str, str] = {}  # by the name that was wished for
        self._changes: list[str] = []
        self._words = set(re.findall(r"\w+", source.text))

    def name(self, wish: str, definition: str = "") -> str:
        """A name that hides none of the user's. What an earlier export left in the kernel may be replaced."""

        def is_free(name: str) -> bool:
            value = self._namespace.get(name)
            is_ours = isinstance(value, torch.amp.GradScaler | ExitStack) or (
                callable(value) and (value.__doc__ or "\0") in definition
            )
            return name not in self._words and (name not in self._namespace or is_ours)

        return next(filter(is_free, (wish if number == 1 else f"{wish}_{number}" for number in count(1))))

    def define(self, template: str, **values: str) -> str:
        """Add the function that `template` defines first, and return the name that it got."""
        text = Template(template).substitute(self._values, **values)
        wish = text.partition("def ")[2].partition("(")[0]
        name = self.name(wish, text)
        self._definitions[wish] = re.sub(rf"(?<![\w.]){wish}(?=[(),])", name, text)
        used = re.findall(
            r"\b(collections|contextlib|copy|fnmatch|functools|itertools|weakref|torch_xla|torch)\.", text
        )
        self.imports.update(used, re.findall(r"\bunittest\.mock\b", text))
        return name

    def change_torch(self, template: str, arguments: str = "", **values: str) -> None:
        """`template` defines a function that changes torch, and returns a context manager that undoes it."""
        self._changes.append(f"{self.define(template, **values)}({arguments})")

    def assembled(self, to_file: bool) -> str:
        source, paragraphs, ending = self._source, [*self._definitions.values(), *self.setup], self.ending
        if self._changes:
            changes = self.name("changes")
            self.imports.add("contextlib")
            entries = (f"{changes}.enter_context({call})\n" for call in self._changes)
            paragraphs.append(f"{changes} = contextlib.ExitStack()\n{''.join(entries)}")
            if not to_file:
                paragraphs.append(Template(_END_WITH_THE_CELL).substitute(changes=changes))
            if to_file or not isinstance(source.tree.body[-1], ast.Expr):  # which a notebook shows
                ending = [f"{changes}.close()\n", *ending]
        lines = source.edited().splitlines(keepends=True)
        start = self._lines_that_must_come_first()
        paragraphs = [_import_lines(self.imports), *paragraphs, "".join(lines[start:]), *ending]
        return "".join(lines[:start]) + "\n".join(each.rstrip("\n") + "\n" for each in paragraphs if each)

    def _lines_that_must_come_first(self) -> int:
        futures = (each for each in self._source.all(ast.ImportFrom) if each.module == "__future__")
        return max([int(self._source.text.startswith("%%")), *(each.end_lineno or 0 for each in futures)])


def _import_lines(modules: Iterable[str]) -> str:
    return "".join(f"import {name}\n" for name in sorted(modules, key=lambda name: ("torch" in name, name)))
