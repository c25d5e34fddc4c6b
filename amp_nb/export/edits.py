"""The changes to make, collected by the passes and applied together by `rewrite`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

import libcst as cst

from amp_nb.export.parsed_cell import ParsedCell


class Edits:
    def __init__(self, cell: ParsedCell, taken: Iterable[str]) -> None:
        self.cell = cell
        self.imports: list[str] = []
        self.setup: list[str] = []  # paragraphs of code, placed after the imports
        self.helpers: list[str] = []
        self.after_helpers: list[str] = []  # set-up that calls a helper
        self.ending: list[str] = []
        self.notes: list[str] = []
        self.changes: dict[cst.CSTNode, list[Callable[[Any], cst.CSTNode]]] = defaultdict(list)
        self.before: dict[cst.CSTNode, list[str]] = defaultdict(list)
        self.after: dict[cst.CSTNode, list[str]] = defaultdict(list)
        self.removed: set[cst.CSTNode] = set()
        self.guards: dict[cst.CSTNode, str] = {}  # statements that run only under a condition
        self.hoisted: dict[cst.CSTNode, tuple[str, bool]] = {}  # expression: its name, and if under autocast
        self.inside: set[cst.CSTNode] = set()  # statements that run under autocast
        self.either: set[cst.CSTNode] = set()  # assignments that may join a block beside them
        self._taken = {*taken, *(name.value for name in cell.all(cst.Name))}
        self._given: dict[str, str] = {}

    def fresh(self, wish: str) -> str:
        """A name that hides none of the user's."""
        choices = (wish if number == 1 else f"{wish}_{number}" for number in count(1))
        name = next(choice for choice in choices if choice not in self._taken)
        self._taken.add(name)
        return name

    def shared(self, wish: str) -> str:
        """Like `fresh`, but the same name each time."""
        if wish not in self._given:
            self._given[wish] = self.fresh(wish)
        return self._given[wish]

    def helper(self, wish: str, source: str) -> str:
        """Define the function `wish`, once, and return the name that it got."""
        name = self.shared(wish)
        text = source.replace(f"{wish}(", f"{name}(").replace(f"({wish},", f"({name},")
        if text not in self.helpers:
            self.helpers.append(text)
        return name

    def wrap(self, node: cst.CSTNode, function: str) -> None:
        self.changes[node].append(lambda new: call_of(function, new))


def call_of(function: str, *arguments: cst.BaseExpression) -> cst.Call:
    def bare(node: cst.BaseExpression) -> cst.BaseExpression:
        keeps = isinstance(node, cst.Tuple | cst.GeneratorExp | cst.NamedExpr | cst.Yield)
        return node if keeps else node.with_changes(lpar=[], rpar=[])

    return cst.Call(cst.parse_expression(function), [cst.Arg(bare(each)) for each in arguments])
