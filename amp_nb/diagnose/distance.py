"""How far a model's outputs are from fp32's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amp_nb.state.containers import floats_in

MAX_OUTPUTS = 32
MAX_VALUES = 2**16  # of each output; a larger one is sampled
MASKED_BELOW = -1e8  # such a value is a mask, whose exact size means nothing


@dataclass(frozen=True)
class Output:
    """A small copy, so that the pass's own tensors can be freed before the next pass."""

    shape: torch.Size
    values: Tensor
    highest: Tensor


def highest(values: Tensor) -> Tensor:
    """It shows NaN and inf, and passes over a mask's -inf. XLA's own max passes over NaN too."""
    high = values.max()
    return torch.where(values.isnan().any(), math.nan, high) if values.device.type == "xla" else high


def sample(output: Any) -> list[Output]:
    found = []
    for values in floats_in(output)[:MAX_OUTPUTS]:
        stride = values.numel() // MAX_VALUES | 1  # an odd one meets every column
        some = (
            values.take(torch.arange(0, values.numel(), stride, device=values.device))
            if stride > 1
            else values
        )
        found.append(Output(values.shape, some.flatten().float(), highest(values)))
    return found


def _read(figures: Sequence[Tensor]) -> list[float]:
    """With one wait for the device, and on XLA one graph."""
    return (
        torch.stack([each.to(figures[0].device, torch.float32) for each in figures]).tolist()
        if figures
        else []
    )


def are_finite(outputs: Sequence[Output]) -> bool:
    return all(peak < math.inf for peak in _read([each.highest for each in outputs]))


def distance(outputs: Sequence[Output], exact: Sequence[Output]) -> float | None:
    """The largest among the outputs. None if no two have the same shape, as a detector's boxes may not."""
    pairs = [(one, other) for one, other in zip(outputs, exact, strict=False) if one.shape == other.shape]
    found = _read([relative_distance(one.values, other.values) for one, other in pairs])
    return max((each if math.isfinite(each) else math.inf for each in found), default=None)


def relative_distance(values: Tensor, exact: Tensor) -> Tensor:
    """The size of the difference over the spread of fp32's values."""
    counted = exact.isfinite() & (exact > MASKED_BELOW)
    exact, difference = exact.where(counted, 0), (values - exact).where(counted, 0)
    unit = exact.abs().max().clamp(min=1e-30)  # squares of large values would overflow
    exact, difference = exact / unit, difference / unit
    spread = (exact - exact.sum() / counted.sum().clamp(min=1)).where(counted, 0).norm()
    # A few values have no spread to speak of.
    scale = exact.norm() if exact.numel() < 8 else torch.where(spread > 0, spread, exact.norm())
    return (difference.norm() / scale.clamp(min=1e-6)).where(exact.any(), 0)


def as_share(value: float) -> str:
    return f"{value:,.0%}" if value >= 0.1 else f"{value:.1%}" if value >= 0.001 else f"{value:.2%}"
