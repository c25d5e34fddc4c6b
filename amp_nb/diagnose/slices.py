"""Cuts a large batch into slices, because replaying all of it in fp32 would take several times the memory."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.diagnose.replay import Call
from amp_nb.state.containers import map_tensors

MAX_SLICES = 16
LEAST_VALUES = 256  # in a slice of the largest input
LEAST_ROWS_FOR_BATCH_NORM = 8
_PLAIN = (str, int, float, type(None))
Value = TypeVar("Value")


class Slices:
    """Each slice is a few rows of every input. Where rows may not be separate examples, there is only one."""

    def __init__(self, call: Call) -> None:
        self._call = call
        inputs = list(_flattened([*call.args, *call.kwargs.values()]))
        tensors = [each for each in inputs if isinstance(each, Tensor) and each.ndim and not each.is_nested]
        self.rows = self.size = max(map(len, tensors), default=1) or 1
        # Any other object, such as a key-value cache, may have rows of its own.
        is_plain = all(isinstance(each, _PLAIN) or _is_dense(each) for each in inputs)
        if tensors and is_plain and all(len(each) in (1, self.rows) for each in tensors):
            size = self._least_rows(max(each.numel() for each in tensors))
            if size < self.rows and not self._has_row_numbers(tensors):
                self.size = size

    @property
    def share(self) -> float:
        return self.size / self.rows

    def __iter__(self) -> Iterator[Call]:
        for start in range(0, self.rows, self.size):
            args, kwargs = self.cut((self._call.args, self._call.kwargs), min(start, self.rows - self.size))
            yield replace(self._call, args=args, kwargs=kwargs)

    def cut(self, value: Value, start: int = 0) -> Value:
        def rows_of(tensor: Tensor) -> Tensor:
            return tensor[start : start + self.size] if tensor.ndim and len(tensor) == self.rows else tensor

        return value if self.size == self.rows else map_tensors(value, rows_of)

    def _least_rows(self, values: int) -> int:
        uses_batch_statistics = any(
            each.training and isinstance(each, NORMALISATION_LAYERS) and hasattr(each, "running_mean")
            for each in self._call.module.modules()
        )
        return max(
            math.ceil(self.rows / MAX_SLICES),
            math.ceil(LEAST_VALUES * self.rows / max(values, 1)),
            LEAST_ROWS_FOR_BATCH_NORM if uses_batch_statistics else 1,
        )

    def _has_row_numbers(self, inputs: list[Tensor]) -> bool:
        """A graph's edges point at rows, and on CUDA an index beyond the slice would end the session."""
        held = (each for module in self._call.module.modules() for each in _tensors_of(module))
        whole = (each for each in (*inputs, *held) if _is_dense(each) and not each.is_floating_point())
        return any(
            each.element_size() > 2
            and each.numel()
            and not each.is_complex()
            and each.max() == self.rows - 1 > 1
            for each in whole
        )


def _tensors_of(module: nn.Module) -> list[Tensor]:
    attributes = (each for each in vars(module).values() if isinstance(each, Tensor))
    return [*module.buffers(recurse=False), *attributes]


def _is_dense(value: object) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta)


def _flattened(values: list[object]) -> Iterator[object]:
    for value in values:
        if type(value) is dict:
            yield from value.values()
        else:
            yield from value if type(value) is tuple or type(value) is list else [value]
