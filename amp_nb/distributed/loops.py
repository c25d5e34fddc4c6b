"""Reads the loop that has just asked a DataLoader for data, to see whether it is sure to train."""

import ast
import linecache
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

from amp_nb.compat.stack import frames

_CHOICES = (ast.If, ast.IfExp, ast.Match, ast.FunctionDef, ast.Lambda)


@lru_cache(maxsize=64)
def _nodes(filename: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(filename)))))
    except (SyntaxError, ValueError):
        return []


def caller_in(namespace: Mapping[str, Any]) -> FrameType | None:
    """The innermost running frame of the notebook's own code."""
    return next((each for each in frames() if each.f_globals is namespace), None)


def is_training_loop(frame: FrameType) -> bool:
    """Whether its line is a `for` that runs a backward pass in every iteration, and updates weights."""
    return any(
        isinstance(node, ast.For)
        and node.lineno <= frame.f_lineno <= (node.iter.end_lineno or 0)
        and _always_backward(node.body, frame.f_globals, set())
        and _updates(node.body, frame.f_globals, set())
        for node in _nodes(frame.f_code.co_filename)
    )


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _updates(body: list[ast.stmt], namespace: Mapping[str, Any], visited: set[str]) -> bool:
    """Saliency maps and adversarial tests run backward passes too, but they are evaluations."""
    for node in (node for statement in body for node in ast.walk(statement)):
        name = _called(node)
        subtracts = name in ("sub_", "add_") or (
            isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Sub)
        )
        if name == "step" or (subtracts and any(getattr(n, "attr", "") == "grad" for n in ast.walk(node))):
            return True
        if name and name not in visited:
            visited.add(name)
            if _updates(_body_of(namespace.get(name)), namespace, visited):
                return True
    return False


def _always_backward(body: list[ast.stmt], namespace: Mapping[str, Any], visited: set[str]) -> bool:
    for statement in body:
        for call in _sure_calls(statement):
            name = _called(call)
            if name == "backward":
                return True
            if isinstance(call.func, ast.Name) and name not in visited:
                visited.add(name)
                if _always_backward(_body_of(namespace.get(name)), namespace, visited):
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
