"""What a forward pass may change, as it was beforehand, so that the pass can run again with the same result."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.module_contents import buffers_of, state_dictionaries

MAX_COPIED_ELEMENTS = 2**17  # a larger buffer is a mask, a table or a quantised weight
_MAX_DEPTH = 8
_SHARED = (nn.Module, type, FunctionType, MethodType, ModuleType)


def without_history(tensor: Tensor) -> Tensor:
    """Holding a tensor that has a history would hold that whole graph."""
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


def is_cache(value: object) -> bool:
    """Whether it is an object that calls update in place, as they do a key-value cache."""
    is_object = hasattr(value, "__dict__") and not isinstance(value, (*_SHARED, Tensor, dict))
    return is_object and callable(getattr(value, "update", None))


class Copier:
    """Copies lists, dictionaries and caches, however they nest, and passes their tensors through `convert`."""

    def __init__(self, convert: Callable[[Tensor], Tensor] = without_history) -> None:
        self._convert = convert
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # ends a cycle
            self._copies[id(value)] = self._copied(value, depth + 1)
        return self._copies[id(value)]

    def _copied(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._convert(value)
        if depth > _MAX_DEPTH:
            return value
        if type(value) in (tuple, list):
            return type(value)(self(each, depth) for each in value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self(each, depth) for each in value)
        if isinstance(value, dict):
            result = copy.copy(value)
            for key, each in value.items():
                result[key] = self(each, depth)
            return result
        if is_cache(value):
            result = copy.copy(value)
            vars(result).update({name: self(each, depth) for name, each in vars(value).items()})
            return result
        return value


class EarlierBuffers:
    """Buffers, such as BatchNorm's statistics. One `cat` copies all those of a dtype."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._slots = [
            (buffers, name, buffer)
            for buffers in map(buffers_of, modules)
            for name, buffer in buffers.items()
        ]
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for _, _, buffer in self._slots:
            if type(buffer) is Tensor and buffer.numel() <= MAX_COPIED_ELEMENTS and buffer.is_contiguous():
                groups.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        self._groups = [
            (group, torch.cat([each if each.dim() == 1 else each.view(-1) for each in group]).detach())
            for group in groups.values()
        ]

    def _values(self) -> Iterator[tuple[Tensor, Tensor]]:
        for group, joined in self._groups:
            for buffer, value in zip(group, joined.split([each.numel() for each in group]), strict=True):
                yield buffer, value.view(buffer.shape)

    def restore(self) -> None:
        for buffer, value in self._values():
            buffer.data.copy_(value)  # through .data, since an earlier graph may have saved the buffer
        for buffers, name, earlier in self._slots:
            buffers[name] = earlier

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside, the modules update throwaway copies of the earlier values."""
        copies = {id(buffer): value.clone() for buffer, value in self._values()}
        present = [buffers.get(name) for buffers, name, _ in self._slots]
        try:
            for buffers, name, buffer in self._slots:
                buffers[name] = copies.get(id(buffer), buffer)
            yield
        finally:
            for (buffers, name, _), buffer in zip(self._slots, present, strict=True):
                buffers[name] = buffer


class EarlierAttributes:
    """Plain attributes, such as a counter or the training flag, and which tensor each parameter name meant."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._earlier = [
            (live, {name: without_history(x) if type(x) is Tensor else x for name, x in live.items()})
            for module in modules
            for live in state_dictionaries(module)
        ]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        present = [dict(live) for live, _ in self._earlier]
        try:
            for live, earlier in self._earlier:
                _replace(live, earlier)
            yield
        finally:
            for (live, _), contents in zip(self._earlier, present, strict=True):
                _replace(live, contents)


def _replace(live: dict[str, Any], contents: dict[str, Any]) -> None:
    live.update(contents)
    for name in live.keys() - contents.keys():
        del live[name]
