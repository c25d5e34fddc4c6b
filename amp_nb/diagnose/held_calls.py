"""Remembers a call of a model for a later replay, without keeping large tensors or any graph in memory."""

import math
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.stack import caller
from amp_nb.core import naming
from amp_nb.diagnose.replay import Call
from amp_nb.state.containers import copy_of, short_containers
from amp_nb.state.reachable import CannotRepeat

KEPT_BYTES = 64 << 10  # a larger tensor is there only while the cell or autograd uses it


class InputsFreed(CannotRepeat):
    def __init__(self) -> None:
        super().__init__("its inputs or its model had been freed")


class HeldCall:
    def __init__(self, call: Call, keeps_all: bool = False) -> None:
        self._module, self._inputs = weakref.ref(call.module), (call.args, call.kwargs)
        if call.kwargs or len(call.args) != 1 or not _is_small(call.args[0], KEPT_BYTES):
            self._inputs = copy_of(
                self._inputs, partial(_hold, math.inf if keeps_all else KEPT_BYTES), short_containers
            )
        frame = caller()
        self._code, self._offset = frame.f_code, frame.f_lasti

    def line(self) -> naming.Line | None:
        """A framework may have made the call, and then the user's line is the one that is running now."""
        row = next((row for start, end, row in self._code.co_lines() if start <= self._offset < end), None)
        is_users = naming.has_users_lines(self._code.co_filename)
        return (self._code.co_filename, row) if row and is_users else naming.users_line()

    def get(self) -> Call:
        if (module := self._module()) is None:
            raise InputsFreed
        args, kwargs = copy_of(
            self._inputs, lambda x: x.tensor() if type(x) is _Place else x, short_containers
        )
        return Call(module, args, kwargs, self.line())


def _is_small(value: Any, max_bytes: float) -> bool:
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return is_dense and not value.requires_grad and value.nbytes <= max_bytes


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
    if type(value) is not Tensor or _is_small(value, max_bytes):
        return value
    is_unusual = value.is_nested or value.device.type == "xla" or value.is_quantized or value.is_conj()
    return value if is_unusual or value.layout is not torch.strided else _Place(value, max_bytes)
