"""Remembers a model's inputs for a later replay, without keeping large tensors or any graph in memory."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_nb.core.events import Args, Kwargs
from amp_nb.state.rollback import CannotRollBack

ALWAYS_KEPT_BYTES = 32 << 10
MAX_DEPTH = 4


class InputsFreed(CannotRollBack):
    def __init__(self) -> None:
        super().__init__("its inputs or its model had been freed")


class HeldInputs:
    """A tensor of up to `max_bytes` is kept alive. A larger one is there only while something else uses it."""

    def __init__(self, args: Args, kwargs: Kwargs, max_bytes: float) -> None:
        if len(args) == 1 and not kwargs and _is_cheap_to_keep(args[0], max_bytes):  # the usual call
            self._inputs: tuple[Args, Kwargs] = args, {}
        else:
            self._inputs = _replaced((args, kwargs), partial(_hold, max_bytes))

    def get(self) -> tuple[Args, Kwargs]:
        return _replaced(self._inputs, lambda each: each.tensor() if type(each) is _Place else each)


def _is_cheap_to_keep(value: object, max_bytes: float) -> bool:
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return is_dense and not value.requires_grad and value.nbytes <= max_bytes  # type: ignore[attr-defined]


class _Place:
    """Where a tensor lies in its storage, which lives while the cell or autograd uses any part of it."""

    def __init__(self, tensor: Tensor, max_bytes: float) -> None:
        storage = tensor.untyped_storage()
        self._storage = weakref.ref(storage)
        self._kept_alive = storage if storage.nbytes() <= max_bytes else None
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._dtype, self._requires_grad, self._is_leaf = tensor.dtype, tensor.requires_grad, tensor.is_leaf

    def tensor(self) -> Tensor:
        if (storage := self._storage()) is None:
            raise InputsFreed
        tensor = torch.empty(0, dtype=self._dtype, device=storage.device)
        tensor.set_(storage, *self._layout).requires_grad_(self._requires_grad)
        with torch.enable_grad():  # a diagnosis tells data from an earlier model's output by its grad_fn
            return tensor if self._is_leaf else tensor.view_as(tensor)


def _hold(max_bytes: float, value: object) -> object:
    if type(value) is not Tensor or _is_cheap_to_keep(value, max_bytes):
        return value
    is_unusual = value.is_nested or value.device.type == "xla" or value.is_quantized or value.is_conj()
    return value if is_unusual or value.layout is not torch.strided else _Place(value, max_bytes)


def _replaced(value: Any, replace: Callable[[object], object], depth: int = 0) -> Any:
    """It opens only built-in containers. This runs in every step, and must never run the user's code."""
    kind = type(value)
    if depth < MAX_DEPTH and (kind is tuple or kind is list):
        return kind([_replaced(each, replace, depth + 1) for each in value])
    if depth < MAX_DEPTH and kind is dict:
        return {key: _replaced(each, replace, depth + 1) for key, each in value.items()}
    return replace(value)
