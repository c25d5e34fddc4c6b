"""Which variable each name in a cell refers to, and which names come from outside the cell."""

from typing import Any

import libcst as cst

from amp_nb.export.parsed_cell import FUNCTIONS, LOOPS, ParsedCell

Key = tuple[Any, str]  # what holds a name, and the name
_SCOPES = (cst.Module, cst.ClassDef, cst.BaseComp, *FUNCTIONS)
_UNPACKING = (cst.Tuple, cst.List, cst.Element, cst.StarredElement)


class Scopes:
    def __init__(self, cell: ParsedCell) -> None:
        self.cell = cell
        self._declared = {
            (self._scope(item), item.name.value): isinstance(cell.parent[item], cst.Global)
            for item in cell.all(cst.NameItem)
        }
        self._bindings: dict[Key, cst.CSTNode] = {}  # the first of each
        self.assigned: set[Key] = set()  # bound other than as a parameter
        self.reads: list[cst.Name] = []
        for node in cell.nodes:
            if isinstance(node, cst.ImportAlias):
                self._bind(self.imported_key(node), node)
            elif isinstance(node, cst.Name) and not cell.enclosing(node, cst.Import, cst.ImportFrom):
                if self.is_bound_here(node):
                    key = (self._scope(node), node.value)
                    if self._declared.get(key) is not False:
                        self._bind((cell.module, node.value) if key in self._declared else key, node)
                elif self._is_read(node):
                    self.reads.append(node)
        self.free: dict[str, cst.Name] = {}  # the first read of each name that the cell takes from outside
        for node in self.reads:
            if self._is_free(node):
                self.free.setdefault(node.value, node)

    def key(self, node: cst.Name) -> Key:
        scope = first = self._scope(node)
        while scope is not self.cell.module and not self._declared.get((scope, node.value)):
            if (scope, node.value) in self._bindings and (
                scope is first or not isinstance(scope, cst.ClassDef)
            ):
                return scope, node.value
            scope = self.cell.enclosing(scope, *_SCOPES)
        return self.cell.module, node.value

    def imported_key(self, alias: cst.ImportAlias) -> Key:
        return self._scope(alias), alias.evaluated_alias or alias.evaluated_name.partition(".")[0]

    def is_bound_here(self, node: cst.CSTNode) -> bool:
        parent = self.cell.parent[node]
        if isinstance(parent, _UNPACKING):
            return self.is_bound_here(parent)
        if isinstance(parent, cst.AugAssign):
            return False
        if isinstance(parent, cst.FunctionDef | cst.ClassDef | cst.Param | cst.AsName | cst.MatchAs):
            return parent.name is node
        return getattr(parent, "target", None) is node and not isinstance(parent, cst.Del)

    def _bind(self, key: Key, node: cst.CSTNode) -> None:
        self._bindings.setdefault(key, node)
        if not isinstance(self.cell.parent[node], cst.Param):
            self.assigned.add(key)

    def _scope(self, node: cst.CSTNode) -> cst.CSTNode:
        parent = self.cell.parent[node]
        if isinstance(parent, cst.FunctionDef | cst.ClassDef) and parent.name is node:
            node = parent
        elif isinstance(parent, cst.Param) and parent.default is node:
            node = self.cell.enclosing(node, *FUNCTIONS)
        return self.cell.enclosing(node, *_SCOPES)

    def _is_read(self, node: cst.Name) -> bool:
        parent = self.cell.parent[node]
        is_label = node in (getattr(parent, "attr", None), getattr(parent, "keyword", None))
        is_constant = node.value in ("True", "False", "None") or node.value in self.cell.ipython_lines
        return not (is_label or is_constant or isinstance(parent, cst.NameItem))

    def _is_free(self, node: cst.Name) -> bool:
        cell, key = self.cell, self.key(node)
        if key[0] is not cell.module:
            return False
        if key not in self._bindings:
            return True
        if cell.enclosing(node, *FUNCTIONS):
            return False
        read, bound = cell.statement(node), cell.statement(self._bindings[key])
        if read is bound:  # as in model = model.to(device)
            return isinstance(read, cst.Assign | cst.AnnAssign | cst.For)
        in_one_loop = any(
            isinstance(each, LOOPS) and each in cell.ancestors(bound) for each in cell.ancestors(read)
        )
        return cell.order[read] < cell.order[bound] and not in_one_loop
