"""Reads the loop that has just asked a DataLoader for data, to see whether it is sure to train."""

import ast
import linecache
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

_CHOICES = (ast.If, ast.IfExp, ast.Match, ast.FunctionDef, ast.Lambda)


@lru_cache(maxsize=64)
def _nodes(filename: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(filename)))))
    except (SyntaxError, ValueError):
        return []


def caller_trains(namespace: Mapping[str, Any]) -> bool:
    """Whether the notebook's innermost running line is a `for` with a backward pass in every iteration."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not namespace:
        frame = frame.f_back
    if frame is None:
        return False
    return any(
        isinstance(node, ast.For)
        and node.lineno <= frame.f_lineno <= (node.iter.end_lineno or 0)
        and _trains(node.body, namespace, set())
        for node in _nodes(frame.f_code.co_filename)
    )


def _trains(body: list[ast.stmt], namespace: Mapping[str, Any], visited: set[str]) -> bool:
    for statement in body:
        for call in _sure_calls(statement):
            name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
            if name == "backward":
                return True
            if isinstance(call.func, ast.Name) and name not in visited:
                visited.add(name)
                if _trains(_body_of(namespace.get(name)), namespace, visited):
                    return True
        if any(isinstance(node, ast.Continue | ast.Return) for node in ast.walk(statement)):
            return False
    return False


def _sure_calls(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call):
        yield node
    if not isinstance(node, _CHOICES):
        for child in ast.iter_child_nodes(node):
            yield from _sure_calls(child)


def _body_of(function: Any) -> list[ast.stmt]:
    if not isinstance(function, FunctionType):
        return []
    code = function.__code__
    for node in _nodes(code.co_filename):
        if isinstance(node, ast.FunctionDef) and (node.name, node.lineno) == (
            code.co_name,
            code.co_firstlineno,
        ):
            return node.body
    return []
