"""Refuses a decision that rests on one process's data: the processes would part ways, and hang or drift."""

import ast
import re
from collections.abc import Sequence

from amp_nb.export.source import Source, last_name, names_in

SAVES = re.compile(r"torch\.save|.*\.save_pretrained")


def check_lockstep(source: Source, sharded: Sequence[ast.For]) -> None:
    """Follows values from the sharded batches through assignments, in the order of the text."""
    local: set[str] = set()  # the variables whose values differ between processes
    for statement in source.all(ast.stmt):
        if isinstance(statement, ast.For):
            is_local = statement in sharded or names_in(statement.iter) & local
            counts = isinstance(statement.iter, ast.Call) and last_name(statement.iter.func) == "enumerate"
            batch = getattr(statement.target, "elts", [statement.target])[-1] if counts else statement.target
            local = local - names_in(statement.target) | (names_in(batch) if is_local else set())
        elif isinstance(statement, ast.Assign | ast.AugAssign):
            assigned = names_in(statement, ast.Store)
            if names_in(statement.value) & local:
                local |= assigned
            elif isinstance(statement, ast.Assign):
                local -= assigned
        elif _decides_for_all(statement, local):
            source.refuse(
                statement.lineno,
                "decides on a value that differs between processes, so they would part ways",
                "Decide on a step count or on an evaluation's result",
            )


def _decides_for_all(statement: ast.stmt, local: set[str]) -> bool:
    if isinstance(statement, ast.If | ast.While):
        return bool(names_in(statement.test) & local) and any(map(_must_be_shared, ast.walk(statement)))
    call = getattr(statement, "value", None)  # a scheduler that is given the loss
    is_step = isinstance(call, ast.Call) and last_name(call.func) == "step"
    return is_step and bool(names_in(statement) & local)


def _must_be_shared(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node.func) in ("step", "backward") or bool(SAVES.fullmatch(ast.unparse(node.func)))
    return isinstance(node, ast.Break | ast.Continue | ast.Return)
