"""Tells what kind of work a cell will do from the objects that its code refers to, however they are named."""

import ast
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.compiler import is_compiled_function
from amp_nb.compat.modules import has_weights
from amp_nb.state.cells import Cell, covered_source
from amp_nb.state.reachable import CannotRepeat, Variables, reachable

MAX_WORK = 2000  # for each object that the cell refers to
Dotted = tuple[str, ...]


@dataclass
class Foreseen:
    has_model: bool = False
    trains: bool = False
    compiles: bool = False  # a function, which has to find autocast on as it starts


@dataclass(frozen=True)
class _References:
    names: frozenset[Dotted]
    imports: Mapping[str, Dotted]
    calls_backward: bool


def _dotted(node: ast.AST) -> Dotted:
    if isinstance(node, ast.Attribute):
        return (*inner, node.attr) if (inner := _dotted(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


@lru_cache(maxsize=16)
def _references_in(source: str) -> _References:
    nodes: list[ast.AST] = []
    with suppress(SyntaxError, ValueError, RecursionError):
        nodes += ast.walk(ast.parse(textwrap.dedent(source)))
    imports: dict[str, Dotted] = {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = (*filter(None, [getattr(node, "module", None)]), alias.name)
            parts = tuple(".".join(path).split("."))
            is_package = isinstance(node, ast.Import) and not alias.asname
            imports[alias.asname or (parts[0] if is_package else alias.name)] = (
                parts[:1] if is_package else parts
            )
    methods = {
        node.func.attr for node in nodes if isinstance(node, ast.Call) and type(node.func) is ast.Attribute
    }
    return _References(frozenset(filter(None, map(_dotted, nodes))), imports, "backward" in methods)


def _referred_to(cell: Cell, references: _References) -> Iterator[Any]:
    """Attributes are followed only through Python modules, which runs none of the user's code."""
    variables = cell.variables()
    for first, *rest in references.names:
        if first in references.imports:
            first, *rest = *references.imports[first], *rest
            value = sys.modules.get(first)
        else:
            value = variables.get(first)
        for name in rest:
            value = vars(value).get(name) if issubclass(type(value), ModuleType) else value
        if not issubclass(type(value), ModuleType):
            yield value


def _objects_behind(value: Any) -> Iterator[Any]:
    yield value
    with suppress(CannotRepeat):
        for each, _ in reachable([value], MAX_WORK, opens_modules=False):
            yield each
            if type(each) is Variables:  # the walk leaves out a library's classes, such as nn.Linear
                found = each.values().values()
                homes = [vars(x) for x in found if issubclass(type(x), ModuleType)]
                yield from (*found, *(home[name] for home in homes for name in each.names & home.keys()))


def foresee(cell: Cell) -> Foreseen:
    references = _references_in(covered_source(cell))
    foreseen = Foreseen(trains=references.calls_backward)
    for value in {id(each): each for each in _referred_to(cell, references)}.values():
        for each in _objects_behind(value):
            kind = type(each)  # isinstance would wake a lazy proxy
            is_class = issubclass(kind, type)
            if issubclass(kind, nn.Module):
                foreseen.has_model |= has_weights(each)
            foreseen.has_model |= is_class and issubclass(each, nn.Module)
            foreseen.trains |= issubclass(each if is_class else kind, Optimizer)
            foreseen.trains |= kind in (Tensor, nn.Parameter) and each.requires_grad
            foreseen.compiles |= each is torch.compile or (
                kind is FunctionType and is_compiled_function(each)
            )
    return foreseen
