"""Moves values between dtypes without losing them, a slice at a time so that little memory is needed."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_SLICES, _SMALLEST_SLICE = 32, 2**18
_EXPONENT_BITS = 0x7F800000
# A remainder takes 6 bytes a value, so this keeps it under 4% of the 16-bit tensor.
_MAX_SHARE_LOST, _FEW_VALUES = 1 / 80, 4


def slices(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of tensors of one shape."""
    first = tensors[0]
    count = min(_SLICES, first.numel() // _SMALLEST_SLICE)
    if count < 2 or first.layout is not torch.strided or first.device.type == "xla":
        return iter([tensors])
    longest = max(range(first.dim()), key=lambda dim: min(first.shape[dim], count))
    return zip(*(each.chunk(count, longest) for each in tensors), strict=True)


def merge_into(wide: Tensor, narrow: Tensor) -> Tensor:
    """Write into `wide` the values that have changed in `narrow` since it was rounded from it."""
    if wide.shape != narrow.shape:  # the cell has resized it
        return narrow.to(wide.dtype)
    wide = wide.to(narrow.device)
    for target, source in slices(wide, narrow):
        target.copy_(torch.where(source == target.to(source.dtype), target, source.to(target.dtype)))
    return wide


@dataclass(frozen=True)
class Remainder:
    """The few values of a bf16 tensor that fp16 cannot hold. It holds all from 2**-17 to 65,280 exactly."""

    shape: torch.Size
    places: Tensor  # in the flattened tensor
    values: Tensor

    def put_into(self, restored: Tensor, narrow: Tensor) -> None:
        """Correct `restored`, which was converted from `narrow`, wherever the cell has left that unchanged."""
        if restored.shape != self.shape or not len(self.places):
            return
        places, values = self.places.to(narrow.device, torch.int64), self.values.to(narrow.device)
        where = torch.unravel_index(places, self.shape) if self.shape else ()
        unchanged = narrow[where] == values.to(narrow.dtype)
        restored[where] = torch.where(unchanged, values, restored[where]).reshape_as(restored[where])


def remainder_in_fp16(data: Tensor) -> Remainder | None:
    """None if fp16 does not suit this bf16 tensor: a value is too large, or many are too small."""
    if data.numel() >= 2**31:
        return None
    flat = data.reshape(-1)
    places, start = [], 0
    for (part,) in slices(flat):
        places.append((part.half().bfloat16() != part).nonzero().flatten() + start)
        start += len(part)
        if sum(map(len, places)) > max(len(flat) * _MAX_SHARE_LOST, _FEW_VALUES):
            return None
    lost = torch.cat(places)
    values = flat[lost].cpu()
    return Remainder(data.shape, lost.int().cpu(), values) if values.half().isfinite().all() else None


def spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """For each fp32 value, the distance between the two values of the 16-bit `dtype` that lie around it."""
    limits = torch.finfo(dtype)
    power_of_two = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return power_of_two.clamp_(max(limits.tiny, 2.0**-118), 2.0**127).mul_(limits.eps)


class StochasticRounding:
    """Rounds up or down by chance, so that the result is right on average and small updates add up.

    It has random streams of its own, which leaves the cell's shuffling and dropout as they would be.
    """

    def __init__(self) -> None:
        self.seed = 0
        self._generators: dict[torch.device, torch.Generator] = {}

    def copy(self, narrow: Tensor, wide: Tensor) -> Tensor:
        """Like `narrow.copy_(wide)`. A value that `narrow` can hold stays exactly as it is."""
        if wide.layout is not torch.strided or wide.is_meta:
            return narrow.copy_(wide)
        device = wide.device if wide.device.type == "cuda" else torch.device("cpu")
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self.seed)
        for target, source in slices(narrow, wide):
            values = source.to(device, torch.float32)
            unit = spacing(values, narrow.dtype)
            units = values / unit
            below = units.floor()
            chance = torch.empty_like(units).uniform_(generator=self._generators[device])
            target.copy_(torch.where(chance < units.sub_(below), below + 1, below).mul_(unit))
        return narrow
