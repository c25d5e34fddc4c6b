"""Moves values between dtypes without losing them, a slice at a time so that little memory is needed."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_SLICES, _SMALLEST_SLICE = 32, 2**18
_EXPONENT_BITS = 0x7F800000
# The bits of 2**-17 and of 65,536 in bf16. fp16 holds every bf16 value from the first to below the second.
_LEAST_EXACT, _TOO_LARGE = 0x3700, 0x4780
# A remainder takes 6 bytes a value in the host's memory, so this keeps it under 4% of the 16-bit tensor.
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
    """The few values of a bf16 tensor that fp16 cannot hold."""

    shape: torch.Size
    places: Tensor  # in the flattened tensor
    values: Tensor

    def put_into(self, restored: Tensor) -> None:
        """Correct a tensor that has come back from fp16, wherever the cell has left it unchanged."""
        if restored.shape != self.shape or not len(self.places):
            return
        flat = restored.reshape(-1)
        places, values = self.places.to(flat.device), self.values.to(flat.device)
        flat[places] = torch.where(flat[places] == values.half().bfloat16(), values, flat[places])
        if not restored.is_contiguous():
            restored.copy_(flat.view(self.shape))


def remainder_in_fp16(data: Tensor, piece: int = 0) -> Remainder | None:
    """None if fp16 does not suit this bf16 tensor: a value is too large, or many are too small.

    `piece` is how many values a GPU may look at in one go. A CPU is fastest on few, which stay in its cache.
    """
    if data.numel() >= 2**31:
        return None
    flat, lost, count = data.reshape(-1), [], 0
    size = _SMALLEST_SLICE * (4 if data.is_cpu else max(piece // _SMALLEST_SLICE, 1))
    for index, part in enumerate(flat.split(size)):
        places = _outside_exact_range(part)
        values = part[places]
        lost.append(places[values.half().bfloat16() != values] + index * size)
        count += lost[-1].numel()
        if count > max(flat.numel() * _MAX_SHARE_LOST, _FEW_VALUES):
            return None
    places = torch.cat(lost)
    values = flat[places].cpu()
    return Remainder(data.shape, places.int().cpu(), values) if values.half().isfinite().all() else None


def _outside_exact_range(values: Tensor) -> Tensor:
    """Their places, and those of some neighbours. On the bits this is many times faster than converting."""
    # Without the sign, the values that are too small wrap round to lie above those that are too large.
    outside = (values.view(torch.int16) - _LEAST_EXACT).bitwise_and_(0x7FFF).ge_(_TOO_LARGE - _LEAST_EXACT)
    if values.numel() % 4:
        return outside.nonzero().flatten()
    fours = outside.view(torch.int64).nonzero()
    return (fours * 4 + torch.arange(4, device=values.device)).flatten()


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
