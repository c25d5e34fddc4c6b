"""Brings in the source of what earlier cells defined."""

import ast
import builtins
import inspect
import linecache
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import libcst as cst
import torch

from amp_nb.export.parsed_cell import ParsedCell
from amp_nb.export.scopes import Scopes

_MAX_LITERAL = 400  # characters
# Running an export defines the cell's functions again, rewritten. A later export starts from their originals.
_ORIGINALS: dict[str, str] = {}


def remember_originals(module: cst.Module, exported: str) -> None:
    definitions = (each for each in module.body if isinstance(each, cst.FunctionDef | cst.ClassDef))
    before = {
        each.name.value: module.code_for_node(each.with_changes(leading_lines=[])) for each in definitions
    }
    with suppress(SyntaxError):  # IPython's own syntax
        for node in ast.parse(exported).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in before:
                _ORIGINALS[ast.dump(node)] = before[node.name]


def borrow(cell: ParsedCell, namespace: Mapping[str, Any], everything: bool) -> None:
    """Add the notebook's functions and classes that the cell uses; for a file, imports and constants too."""
    tried: set[str] = set()
    while wanted := [name for name in Scopes(cell).free if name in namespace and name not in tried]:
        tried.update(wanted)
        for name in reversed(wanted):
            target = namespace[name]
            source = _definition(name, target, namespace)
            if everything and source is None:
                source = _import(name, target) or _constant(name, target)
            if source:
                cell.borrow(name, source)
    cell.sort_borrowed(list(namespace))


def missing(cell: ParsedCell) -> dict[str, Any]:
    """The names that the code would lack in a new process, each with its first use."""
    given = {"torch", "amp_nb", "__file__", *vars(builtins)} - {"display", "get_ipython"}
    return {name: node for name, node in Scopes(cell).free.items() if name not in given}


def _definition(name: str, target: Any, namespace: Mapping[str, Any]) -> str | None:
    """A class has no source of its own in a notebook, so it is found through one of its methods."""
    if not (inspect.isfunction(target) or inspect.isclass(target)):
        return None
    for member in vars(target).values() if inspect.isclass(target) else [target]:
        function = inspect.unwrap(member) if inspect.isfunction(member) else None
        if getattr(function, "__globals__", None) is not namespace:
            continue
        code = function.__code__  # type: ignore[union-attr]
        lines = linecache.getlines(code.co_filename)
        try:
            tree = ast.parse("".join(lines))
        except SyntaxError:
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name and not node.col_offset:
                first = min(each.lineno for each in (node, *node.decorator_list))
                if first <= code.co_firstlineno <= (node.end_lineno or 0):
                    source = _ORIGINALS.get(ast.dump(node)) or "".join(lines[first - 1 : node.end_lineno])
                    return source.rstrip() + "\n"
    return None


def _import(name: str, target: Any) -> str | None:
    if isinstance(target, ModuleType):
        return f"import {target.__name__}{'' if target.__name__ == name else f' as {name}'}\n"
    if not (inspect.isclass(target) or inspect.isroutine(target)):
        return None
    own = getattr(target, "__name__", "")
    parts = (getattr(target, "__module__", None) or "__main__").split(".")
    for home in (".".join(parts[: length + 1]) for length in range(len(parts))):
        if home != "__main__" and getattr(sys.modules.get(home), own, None) is target:
            return f"from {home} import {own}{'' if own == name else f' as {name}'}\n"
    return None


def _constant(name: str, target: Any) -> str | None:
    if isinstance(target, torch.device):
        return f'{name} = torch.device("{target.type}")\n'
    if isinstance(target, torch.dtype) or (_is_literal(target) and len(repr(target)) <= _MAX_LITERAL):
        return f"{name} = {target!r}\n"
    return None


def _is_literal(target: Any) -> bool:
    if type(target) in (list, tuple, dict):
        items = [*target, *target.values()] if isinstance(target, dict) else target
        return len(items) <= _MAX_LITERAL and all(each is not target and _is_literal(each) for each in items)
    return type(target) in (bool, int, str, type(None)) or (type(target) is float and math.isfinite(target))
