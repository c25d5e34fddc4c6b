"""Recognises the calls in which a model writes a text token by token, and whether its weights stay the same."""

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from amp_nb.backends.base import Backend
from amp_nb.compat.modules import modules_of, parameters_of
from amp_nb.compat.tensors import sole_storage, sum_of_versions


def key_value_cache_in(arguments: Iterable[Any]) -> object | None:
    kinds = ((type(each), each) for each in arguments)
    return next((each for kind, each in kinds if "Cache" in kind.__name__ and kind.__weakrefoffset__), None)


class Text:
    """Follows one model's calls. They belong to a text if they share a key-value cache, or if their tokens grow."""

    def __init__(self) -> None:
        self.calls = 0  # in the current text; 0 if the latest call belongs to none
        self.cache: Callable[[], object | None] = lambda: None
        self._shape: tuple[int, ...] = ()

    def follow(self, arguments: tuple[Any, ...]) -> None:
        cache = key_value_cache_in(arguments)
        if cache is not None:
            self.calls = self.calls + 1 if cache is self.cache() else 1
            self.cache = weakref.ref(cache)
            return
        first = next((each for each in arguments if type(each) is Tensor), None)
        shape = () if first is None or first.dtype is not torch.int64 or first.is_nested else first.shape
        earlier, self._shape = self._shape, shape
        has_grown = bool(earlier) and shape == (*earlier[:-1], earlier[-1] + 1)
        is_cropped = bool(self.calls and shape) and shape == earlier  # to the longest context of the model
        self.calls = self.calls + 1 if has_grown or is_cropped else 0


class Weights:
    """A model's weights as a text began. `on_end` is called if the model or its key-value cache is freed."""

    def __init__(self, model: nn.Module, cache: object | None, on_end: Callable[[], None]) -> None:
        self.of_model = id(model)
        self._ends = [weakref.ref(each, lambda _: on_end()) for each in (model, cache) if each is not None]
        self._places = [place for each in modules_of(model) if (place := parameters_of(each))]
        self._weights = self._in_places()
        self._versioned = [each for each in self._weights if each is not None and not each.is_inference()]
        self._versions = sum_of_versions(self._versioned)
        # Autocast keeps a copy of no other kind.
        self._copied = {
            x for x in self._weights if x is not None and x.requires_grad and x.dtype is torch.float32
        }
        self._storages = [storage for each in self._copied if (storage := sole_storage(each)) is not None]

    def _in_places(self) -> list[Tensor | None]:
        return [each for place in self._places for each in place.values()]

    def can_be_kept(self, backend: Backend) -> bool:
        """Whether every change would show, and the copies would take at most half of the free memory."""
        if not self._copied or len(self._storages) < len(self._copied):
            return False
        capacity, held = backend.memory_capacity(), backend.memory_now()
        copies = sum(each.nbytes for each in self._copied) // 2
        return capacity is None or held is None or 2 * copies <= capacity - held

    def are_unchanged(self) -> bool:
        now = self._in_places()
        are_same = len(now) == len(self._weights) and all(map(operator.is_, now, self._weights))
        has_no_array = all(map(UntypedStorage.resizable, self._storages))
        return are_same and has_no_array and sum_of_versions(self._versioned) == self._versions
