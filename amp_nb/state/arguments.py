"""Copies a call's arguments, for a repeat that comes long after the call."""

import copy
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_MAX_DEPTH = 8
_CODE = (nn.Module, type, FunctionType, MethodType, ModuleType)


def _is_cache(value: object) -> bool:
    """Whether it is an object that calls update in place, as they do a key-value cache."""
    is_object = hasattr(value, "__dict__") and not isinstance(value, _CODE)
    return is_object and callable(getattr(value, "update", None))


class Copier:
    """Copies lists, dictionaries and caches, however they nest, and passes their tensors through `convert`.

    A graph that held the cache itself would never be freed, since the cache holds the graph.
    """

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.leaves: list[Any] = []  # the converted tensors, and whatever was not copied
        self._convert = convert
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # ends a cycle
            self._copies[id(value)] = self._copied(value, depth + 1)
        return self._copies[id(value)]

    def _copied(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor) or depth > _MAX_DEPTH:
            return self._leaf(value)
        if type(value) in (tuple, list):
            return type(value)(self(each, depth) for each in value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self(each, depth) for each in value)
        if not (isinstance(value, dict) or _is_cache(value)):
            return self._leaf(value)
        result = copy.copy(value)
        members = result if isinstance(result, dict) else vars(result)
        for key, each in list(members.items()):
            members[key] = self(each, depth)
        return result

    def _leaf(self, value: Any) -> Any:
        self.leaves.append(self._convert(value) if isinstance(value, Tensor) else value)
        return self.leaves[-1]
