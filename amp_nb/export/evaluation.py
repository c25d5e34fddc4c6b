"""Evaluates expressions in the abstract, given what is known of each variable."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import libcst as cst
import torch

from amp_nb.export.parsed_cell import FUNCTIONS, ParsedCell, method_name, receiver
from amp_nb.export.scopes import Key, Scopes
from amp_nb.export.values import (
    NOTHING,
    SUBSET,
    Defined,
    Group,
    Guessed,
    Imported,
    Live,
    Made,
    Part,
    Role,
    Value,
    Values,
    depth,
    is_item,
    last_name,
    lists_parameters,
    live_attribute,
    live_class,
    package,
    path,
)

_RETURN_SELF = {"to", "cuda", "cpu", "train", "eval", "float", "double", "requires_grad_", "apply"}
_PASS_ITEMS_ON = {"iter", "list", "tuple", "reversed", "tqdm", "tqdm_notebook", "cycle", "islice"}
_MAKE_MODULES = re.compile(
    r"torchvision\.models\.(.*\.)?[a-z]\w+$|timm\..*create_model$|torch\.hub\.load$|torch\.jit\."
    r"|transformers\..*(Model|For[A-Z])\w*\.from_(pretrained|config)$"
)
_MAX_DEPTH = 10  # bounds what `x = f(x)` can build
MAX_ITEMS = 64


class Evaluator:
    def __init__(self, cell: ParsedCell) -> None:
        self.cell = cell
        self.scopes = Scopes(cell)
        self._known: dict[Key, set[Value]] = defaultdict(set)
        self._cache: dict[cst.CSTNode, Values] = {}

    def of(self, node: cst.CSTNode | None) -> Values:
        if node is None:
            return NOTHING
        if node not in self._cache:
            self._cache[node] = frozenset(each for each in self._evaluate(node) if depth(each) <= _MAX_DEPTH)
        return self._cache[node]

    def having(self, role: Role, node: cst.CSTNode | None) -> Values:
        return frozenset(value for value in self.of(node) if self.role(value) is role)

    def role(self, value: Value) -> Role | None:
        if isinstance(value, Guessed):
            return value.role
        if isinstance(value, Part):
            return Role.MODULE if is_item(value) and self.role(value.owner) is Role.MODULE else None
        if isinstance(value, Made):
            if isinstance(value.maker, Defined | Live) and (role := self.class_role(value.maker)):
                return role
            if "schedule" in last_name(value.maker) and not isinstance(value.maker, Part):
                return Role.SCHEDULER
            return Role.MODULE if _MAKE_MODULES.match(path(value.maker)) else None
        kind = live_class(value)
        return self.class_role(Live(kind)) if kind else None

    def class_role(self, value: Value) -> Role | None:
        """The role of a class's instances."""
        for each in self.lineage(value):
            if isinstance(each, Live) and inspect.isclass(each.target):
                for role in Role:
                    if issubclass(each.target, role.value):
                        return role
        return None

    def lineage(self, value: Value) -> list[Value]:
        """A class, and its bases as far as the first that the cell does not define."""
        found = [value]
        for each in found:
            if isinstance(each, Defined) and isinstance(each.node, cst.ClassDef):
                found += [base for arg in each.node.bases for base in self.of(arg.value) if base not in found]
        return found

    def attribute(self, owner: Value, name: str) -> set[Value]:
        if isinstance(owner, Imported):
            return {Imported(f"{owner.path}.{name}")}
        if isinstance(owner, Live):
            return {live_attribute(owner, name)}
        found = set(self._known.get((owner, name), ()))
        for kind in self.lineage(owner.maker if isinstance(owner, Made) else owner):
            if isinstance(kind, Defined) and not found:
                for member in self._known.get((kind.node, name), ()):
                    is_method = isinstance(member, Defined) and isinstance(owner, Made)
                    found.add(Defined(member.node, bound=True) if is_method else member)  # type: ignore[union-attr]
        return found or {Part(owner, name)}

    def items(self, values: Iterable[Value]) -> set[Value]:
        found: set[Value] = set()
        for value in values:
            if isinstance(value, Group):
                found.update(*value.items)
            elif isinstance(value, Live) and isinstance(value.target, dict | torch.nn.ModuleDict):
                found.update(map(Live, islice(value.target.values(), MAX_ITEMS)))
            elif isinstance(value, Live) and isinstance(
                value.target, list | tuple | torch.nn.Sequential | torch.nn.ModuleList
            ):
                found.update(map(Live, islice(value.target, MAX_ITEMS)))
            elif self.role(value) is not Role.LOADER:
                found.add(Part(value, "[]"))
        return found

    def functions(self, call: cst.Call) -> list[Defined]:
        """The cell's functions that a call runs directly. A module's `forward` is not among them."""
        found: list[Value] = []
        for callee in self.of(call.func):
            if isinstance(callee, Defined) and isinstance(callee.node, cst.ClassDef):
                found += self.attribute(Made(callee, call), "__init__")
            elif isinstance(callee, Made) and self.role(callee) is not Role.MODULE:
                found += self.attribute(callee, "__call__")
            else:
                found.append(callee)
        return [each for each in found if isinstance(each, Defined) and isinstance(each.node, FUNCTIONS)]

    def _evaluate(self, node: cst.CSTNode) -> Iterable[Value]:
        if isinstance(node, cst.Name):
            return self._known.get(self.scopes.key(node), ())
        if isinstance(node, cst.Attribute):
            return [each for owner in self.of(node.value) for each in self.attribute(owner, node.attr.value)]
        if isinstance(node, cst.Subscript):
            return [each for owner in self.of(node.value) for each in self._item(owner, node)]
        if isinstance(node, cst.Tuple | cst.List | cst.Set | cst.Dict):
            return [Group(tuple(self.of(element.value) for element in node.elements))]
        if isinstance(node, cst.BaseComp):
            return [Group((self._comprehended(node),))]
        if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Add):
            sides = self.of(node.left) | self.of(node.right)
            return [each for each in sides if isinstance(each, Group) or lists_parameters(each)]
        if isinstance(node, cst.IfExp):
            return self.of(node.body) | self.of(node.orelse)
        if isinstance(node, cst.BooleanOperation):
            return self.of(node.left) | self.of(node.right)
        if isinstance(node, cst.NamedExpr):
            return self.of(node.value)
        if isinstance(node, cst.Lambda):
            return [Defined(node)]
        return self._results(node) if isinstance(node, cst.Call) else ()

    def _item(self, owner: Value, subscript: cst.Subscript) -> Iterable[Value]:
        index = getattr(subscript.slice[0].slice, "value", None)
        text = self.cell.code(index) if index else ""
        is_dict = isinstance(owner, Live) and type(owner.target) is dict
        if is_dict and isinstance(index, cst.SimpleString) and index.evaluated_value in owner.target:  # type: ignore[union-attr]
            return [Live(owner.target[index.evaluated_value])]  # type: ignore[union-attr]
        if not re.fullmatch(r"-?\d+", text) or self.role(owner) is not Role.MODULE:
            return self.items([owner])
        if isinstance(owner, Live) and isinstance(owner.target, torch.nn.Sequential | torch.nn.ModuleList):
            return map(Live, list(owner.target)[int(text) :][:1])
        return [Part(owner, f"[{text}]")]

    def _comprehended(self, node: Any) -> Values:
        values = self.of(node.value if isinstance(node, cst.DictComp) else node.elt)
        if all("grad" in self.cell.code(test) for test in node.for_in.ifs):
            return values
        subset = f"{SUBSET} {self.cell.order[node]}"
        return frozenset(each if self.role(each) else Part(each, subset) for each in values)

    def _results(self, call: cst.Call) -> Iterator[Value]:
        given = [self.of(arg.value) for arg in call.args if arg.keyword is None]
        first = given[0] if given else NOTHING
        if method_name(call) in _RETURN_SELF:
            yield from self.of(receiver(call))
            return
        for callee in self.of(call.func):
            name = last_name(callee)
            if isinstance(callee, Defined) and isinstance(callee.node, FUNCTIONS):
                yield from self._known.get((callee.node, "return"), ())
            elif name in ("enumerate", "zip"):
                loaders = [each for values in given for each in values if self.role(each) is Role.LOADER]
                row = [NOTHING, first] if name == "enumerate" else given
                yield from loaders or [
                    Group((frozenset([Group(tuple(frozenset(self.items(v)) for v in row))]),))
                ]
            elif name == "items" and isinstance(callee, Part):
                yield Group((frozenset([Group((NOTHING, frozenset(self.items([callee.owner]))))]),))
            elif name == "values" and isinstance(callee, Part):
                yield callee.owner
            elif name == "deepcopy" and any(self.role(each) is Role.MODULE for each in first):
                yield Guessed(f"copy {self.cell.order[call]}", Role.MODULE)
            elif (name in _PASS_ITEMS_ON and first) or (name == "compile" and package(callee) == "torch"):
                yield from first
            elif isinstance(callee, Part) and hasattr(torch.Tensor, name):
                continue
            elif self.role(callee) is not Role.MODULE:
                yield Made(callee, call)
