"""Works out what each name of a cell stands for, from its assignments, its calls and the kernel."""

import builtins
import re
from collections.abc import Iterable, Mapping
from typing import Any

import libcst as cst

from amp_nb.export.evaluation import MAX_ITEMS, Evaluator
from amp_nb.export.parsed_cell import FUNCTIONS, ParsedCell, method_name, receiver
from amp_nb.export.values import (
    Defined,
    Group,
    Guessed,
    Imported,
    Live,
    Made,
    Role,
    Value,
    from_kernel,
    imported,
    live_class,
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
_SOME_CALL = cst.Call(cst.Name("later"))  # stands for the call that a later cell will make


class Names(Evaluator):
    """Ignores the order of statements: a name stands for everything that is ever assigned to it."""

    def __init__(self, cell: ParsedCell, namespace: Mapping[str, Any]) -> None:
        super().__init__(cell)
        for name in self.scopes.free:
            if name in namespace:
                self._known[cell.module, name].add(from_kernel(namespace[name]))
            elif name in _USUAL_IMPORTS:
                self._known[cell.module, name].add(imported(_USUAL_IMPORTS[name]))
            elif hasattr(builtins, name):
                self._known[cell.module, name].add(Live(getattr(builtins, name)))
        self._settle()
        self._bind_uncalled_methods()
        self._settle()
        self._guess()
        self._settle()

    def _settle(self) -> None:
        size = -1
        # Containers can nest without end in a loop, so the rounds are bounded too.
        for _ in range(12):
            self._cache = {}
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
            known.update([each for each in values if len(known) < MAX_ITEMS or self.role(each)])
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

    def _bind_uncalled_methods(self) -> None:
        made = [each for call in self.cell.all(cst.Call) for each in self.of(call) if isinstance(each, Made)]
        for method in self.cell.all(cst.FunctionDef):
            owner, parameters = self.cell.enclosing(method, cst.ClassDef, *FUNCTIONS), method.params.params
            if not isinstance(owner, cst.ClassDef) or not parameters or self.of(parameters[0].name):
                continue
            if not any("staticmethod" in self.cell.code(each) for each in method.decorators):
                kind = Defined(owner)
                instances = [each for each in made if kind in self.lineage(each.maker)]
                self._assign(parameters[0].name, instances or [Made(kind, _SOME_CALL)])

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
