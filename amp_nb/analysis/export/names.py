"""Works out what each name of a cell stands for, from its assignments, its calls and the kernel."""

import builtins
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import libcst as cst
import torch

from amp_nb.analysis.export.cell import FUNCTIONS, Cell, method_name, receiver
from amp_nb.analysis.export.scopes import Key, Scopes
from amp_nb.analysis.export.values import (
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
    from_kernel,
    imported,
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
_ROLE_BY_METHOD = {"parameters": Role.MODULE, "named_parameters": Role.MODULE, "eval": Role.MODULE}
_ROLE_BY_NAME = {
    Role.SCHEDULER: re.compile(r"sched"),
    Role.OPTIMIZER: re.compile(r"(^|_)opt(im|imi[sz]er)?([_\dA-Z]|$)"),
    Role.LOADER: re.compile(r"loader$|(^|_)dl$"),
    Role.MODULE: re.compile(r"(model|net|network|criterion|loss_fn|loss_func|encoder|decoder)$"),
}
_USUAL_IMPORTS = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "tqdm": "tqdm.tqdm",
    "amp_nb": "amp_nb",
}
_MAX_DEPTH = 10  # bounds what `x = f(x)` can build
_MAX_ITEMS = 64


class Names:
    """Ignores the order of statements: a name stands for everything that is ever assigned to it."""

    def __init__(self, cell: Cell, namespace: Mapping[str, Any]) -> None:
        self.cell = cell
        self.scopes = Scopes(cell)
        self._known: dict[Key, set[Value]] = defaultdict(set)
        for name in self.scopes.free:
            if name in namespace:
                self._known[cell.module, name].add(from_kernel(namespace[name]))
            elif name in _USUAL_IMPORTS:
                self._known[cell.module, name].add(imported(_USUAL_IMPORTS[name]))
            elif hasattr(builtins, name):
                self._known[cell.module, name].add(Live(getattr(builtins, name)))
        self._settle()
        self._guess()
        self._settle()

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
                found.update(map(Live, islice(value.target.values(), _MAX_ITEMS)))
            elif isinstance(value, Live) and isinstance(
                value.target, list | tuple | torch.nn.Sequential | torch.nn.ModuleList
            ):
                found.update(map(Live, islice(value.target, _MAX_ITEMS)))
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

    def _settle(self) -> None:
        size = -1
        # Containers can nest without end in a loop, so the rounds are bounded too.
        for _ in range(12):
            self._cache: dict[cst.CSTNode, Values] = {}
            if size == (size := sum(map(len, self._known.values()))):
                return
            for node in self.cell.nodes:
                self._learn(node)

    def _learn(self, node: cst.CSTNode) -> None:
        if isinstance(node, cst.Assign):
            for target in node.targets:
                self._assign(target.target, self.of(node.value))
        elif isinstance(node, cst.AnnAssign | cst.NamedExpr):
            self._assign(node.target, self.of(node.value))
        elif isinstance(node, cst.For | cst.CompFor):
            self._assign(node.target, self.items(self.of(node.iter)))
        elif isinstance(node, cst.WithItem) and node.asname:
            self._assign(node.asname.name, self.of(node.item))
        elif isinstance(node, cst.FunctionDef | cst.ClassDef):
            self._assign(node.name, [Defined(node)])
        elif isinstance(node, cst.Param):
            self._assign(node.name, self.of(node.default))
        elif isinstance(node, cst.Return):
            self._known[self.cell.enclosing(node, *FUNCTIONS), "return"] |= self.of(node.value)
        elif isinstance(node, cst.Lambda):
            self._known[node, "return"] |= self.of(node.body)
        elif isinstance(node, cst.ImportAlias):
            self._import(node)
        elif isinstance(node, cst.Call):
            self._pass_arguments(node)

    def _assign(self, target: cst.CSTNode, values: Iterable[Value]) -> None:
        if isinstance(target, cst.Name):
            known = self._known[self.scopes.key(target)]
            known.update([each for each in values if len(known) < _MAX_ITEMS or self.role(each)])
        elif isinstance(target, cst.Attribute):
            for owner in self.of(target.value):
                self._known[owner, target.attr.value].update(values)
        elif isinstance(target, cst.Subscript):
            self._assign(target.value, [Group((frozenset(values),))])
        elif isinstance(target, cst.Tuple | cst.List):
            for value in values:
                by_position = isinstance(value, Group) and len(value.items) == len(target.elements)
                for index, element in enumerate(target.elements):
                    self._assign(element.value, value.items[index] if by_position else self.items([value]))  # type: ignore[union-attr]

    def _import(self, alias: cst.ImportAlias) -> None:
        statement, dotted = self.cell.parent[alias], alias.evaluated_name
        if isinstance(statement, cst.ImportFrom):
            source = imported(self.cell.code(statement.module)) if statement.module else Imported("")
            values = self.attribute(source, dotted)
        else:
            values = {imported(dotted if alias.asname else dotted.partition(".")[0])}
        self._known[self.scopes.imported_key(alias)] |= values

    def _pass_arguments(self, call: cst.Call) -> None:
        if method_name(call) == "append" and call.args:
            held = frozenset(each for each in self.of(call.args[0].value) if self.role(each))
            self._assign(receiver(call), [Group((held,))] if held else [])
        for function in self.functions(call):
            signature = function.node.params  # type: ignore[union-attr]
            names = [param.name for param in (*signature.posonly_params, *signature.params)]
            if function.bound and names:
                instances = (
                    self.of(receiver(call)) if method_name(call) else self.of(call) | self.of(call.func)
                )
                self._assign(names.pop(0), [each for each in instances if isinstance(each, Made)])
            by_keyword = {name.value: name for name in (*names, *(p.name for p in signature.kwonly_params))}
            for arg in call.args:
                if arg.keyword and arg.keyword.value in by_keyword:
                    self._assign(by_keyword[arg.keyword.value], self.of(arg.value))
                elif not arg.keyword and not arg.star and names:
                    self._assign(names.pop(0), self.of(arg.value))

    def _guess(self) -> None:
        """Give a role to names that are still unknown: by their methods first, then by convention."""
        for by_method in (True, False):
            for node in self.scopes.reads:
                values = self.of(node)
                if not all(map(self.is_opaque, values)):
                    continue
                parent = self.cell.parent[node]
                if by_method:
                    role = (
                        _ROLE_BY_METHOD.get(parent.attr.value) if isinstance(parent, cst.Attribute) else None
                    )
                else:
                    role = next((r for r, words in _ROLE_BY_NAME.items() if words.search(node.value)), None)
                key = self.scopes.key(node)
                if role and (values or key not in self.scopes.assigned):
                    self._known[key] = {Guessed(node.value, role)}
                    self._cache = {}

    def is_opaque(self, value: Value) -> bool:
        return (
            isinstance(value, Made)
            and not self.role(value)
            and (
                isinstance(value.maker, Imported)
                or not (live_class(value) or isinstance(value.maker, Defined))
            )
        )
