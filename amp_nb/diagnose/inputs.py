"""Copies a call's inputs deeply enough that a second forward pass cannot change the originals."""

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

MAX_OBJECTS = 20_000
MAX_DEPTH = 40
_ATOMS = (str, bytes, int, float, complex, type(None), ModuleType)


def copied(inputs: Any, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """Unlike deepcopy, it takes tensors with a history, and shares modules and functions.

    A key-value cache, which every call extends, lies many levels down.
    """
    done: dict[int, tuple[Any, Any]] = {}  # with the original, so that its id stays its own

    def visit(item: Any, depth: int) -> Any:
        if isinstance(item, _ATOMS) or callable(item):
            return item
        if id(item) not in done:
            if len(done) > MAX_OBJECTS or depth > MAX_DEPTH:
                raise RuntimeError("its inputs hold too many objects to copy")
            done[id(item)] = item, rebuild(item, depth + 1)
        return done[id(item)][1]

    def rebuild(item: Any, depth: int) -> Any:
        if isinstance(item, Tensor):
            value = convert(item.detach()).clone()
            # No leaf, which an in-place op would refuse.
            return value.requires_grad_().clone() if item.requires_grad else value
        if isinstance(item, torch.Generator):
            return item.clone_state()
        if isinstance(item, tuple):
            members = [visit(each, depth) for each in item]
            return item._make(members) if hasattr(item, "_make") else type(item)(members)
        twin = copy.copy(item)
        done[id(item)] = item, twin  # ends a cycle
        if twin is not item:
            if isinstance(item, list | dict):
                for key, member in list(item.items() if isinstance(item, dict) else enumerate(item)):
                    twin[key] = visit(member, depth)
            for name, member in list(getattr(item, "__dict__", {}).items()):
                vars(twin)[name] = visit(member, depth)
        return twin

    return visit(inputs, 0)
