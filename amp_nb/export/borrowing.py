"""Brings in the source of what earlier cells defined, for code that has to run in a new process."""

import ast
import builtins
import dis
import inspect
import linecache
import math
import re
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, ModuleType
from typing import Any

import torch

from amp_nb.state.sources import free_variables

_MAX_LITERAL = 400  # characters
_SHORTEST_SECRET = 6
_SECRET = re.compile(r"(token|secret|password|key)'?( =|:) '[^']{6}", re.IGNORECASE)
_GIVEN = {"torch", "amp_nb", "__file__", *vars(builtins)} - {"display", "get_ipython"}


def borrow(code: CodeType, namespace: Mapping[str, Any], env_values: Iterable[str]) -> tuple[str, list[str]]:
    """The imports, constants, functions and classes that `code` uses, and the names that it still lacks.

    A constant that may be a secret counts as lacking, since a notebook often reads one from a vault.
    """
    secrets = [value for value in env_values if len(value) >= _SHORTEST_SECRET]
    lines: dict[str, str] = {}
    definitions: dict[str, str] = {}
    wanted, lacking = free_variables(code), []
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_NAME"}
    own -= {name for name in own if _import(name, namespace.get(name))}  # a class above needs its imports
    for name in wanted:
        target = namespace.get(name)
        if name in namespace and (definition := _definition(name, target, namespace)):
            definitions[name] = definition
            used = free_variables(compile(definition, name, "exec"))
            wanted += [each for each in used if each not in wanted and each not in own]
            continue
        line = name in namespace and (_import(name, target) or _constant(name, target))
        if line and not _SECRET.search(line) and not any(secret in line for secret in secrets):
            lines[name] = line
        elif name not in _GIVEN:
            lacking.append(name)
    heading = "".join(sorted(lines.values(), key=lambda line: (" = " in line, line)))
    # The namespace has them in the order of their making, so each finds its base class or decorator.
    paragraphs = [heading, *(definitions[name] for name in namespace if name in definitions)]
    return "".join(f"{each}\n" for each in paragraphs if each), lacking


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
                    return "".join(lines[first - 1 : node.end_lineno]).rstrip() + "\n"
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
