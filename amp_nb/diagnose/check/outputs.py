"""Sets a replay's outputs beside fp32's, and decides whether ordinary rounding explains the difference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amp_nb.state.containers import short_name, tensors_in

MAX_OUTPUTS = 32
MAX_VALUES = 2**16  # of each output; a larger one is sampled
# Healthy models stay under about 5 times the floor's distance, and broken ones start at about 10.
FAILING_RATIO, CURED_RATIO = 8.0, 3.0
NEGLIGIBLE = 0.001  # added to the floor's distance, which may be zero
MASKED_BELOW = -1e8  # such a value is a mask, whose exact size means nothing
LEAST_SHARE = 0.02  # of an output's values, for a count of wrong or tied ones to matter
LEAST_TIES = 8
# Outputs around so large a value are in the units of the data, and the last rounding must not swamp their spread.
LARGE_OFFSET, SWAMPED = 16.0, 0.3


@dataclass(frozen=True)
class Output:
    shape: torch.Size
    values: Tensor  # flat: float32, or int64 for whole numbers and booleans
    largest: Tensor  # of all its values, and NaN if any is


@dataclass(frozen=True)
class Symptom:
    kind: str  # error, non-finite, shape, distance, whole-numbers, ties, offset, gradients or input
    text: str  # completes "..., because"


@dataclass(frozen=True)
class Agreement:
    symptom: Symptom | None = None
    distance: float = 0.0
    ratio: float | None = None
    is_constant: bool = False  # fp32's output does not vary, as with a head that starts at zero
    is_finite_in_fp32: bool = True


def sample(output: Any) -> list[Output]:
    """Small copies, so that the pass's own tensors can be freed before the next pass."""
    found = []
    for tensor in list(tensors_in(output))[:MAX_OUTPUTS]:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
            continue
        values = (
            torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
        )
        wide = torch.float32 if values.is_floating_point() else torch.int64
        if values.numel() > MAX_VALUES:  # an odd stride meets every column
            stride = values.numel() // MAX_VALUES | 1
            some = values.take(torch.arange(0, values.numel(), stride, device=values.device))
        else:
            some = values.flatten()
        found.append(Output(tensor.shape, some.to(wide, copy=True), largest(values)))
    return found


def largest(values: Tensor) -> Tensor:
    """It shows NaN and inf, and passes over a mask's -inf."""
    if not values.numel() or not values.is_floating_point():
        return values.new_zeros((), dtype=torch.float32)
    high = values.max().float()
    return torch.where(values.isnan().any(), math.nan, high) if values.device.type == "xla" else high


def read(figures: Sequence[Tensor]) -> list[float]:
    """With one wait for the device, and on XLA one graph."""
    if not figures:
        return []
    return torch.stack([each.to(figures[0].device, torch.float32) for each in figures]).tolist()


def are_finite(outputs: Sequence[Output]) -> bool:
    return all(peak < math.inf for peak in read([each.largest for each in outputs]))


def _distance(values: Tensor, exact: Tensor) -> Tensor:
    """The size of the difference over the spread of fp32's values."""
    counted = exact.isfinite() & (exact > MASKED_BELOW)
    exact, difference = exact.where(counted, 0), (values - exact).where(counted, 0)
    unit = exact.abs().max().clamp(min=1e-30)  # squares of large values would overflow
    exact, difference = exact / unit, difference / unit
    spread = (exact - exact.sum() / counted.sum().clamp(min=1)).where(counted, 0).norm()
    scale = exact.norm() if exact.numel() < 8 else torch.where(spread > 0, spread, exact.norm())
    return (difference.norm() / scale.clamp(min=1e-6)).where(exact.any(), 0)


def _float_figures(low: Tensor, exact: Tensor, floors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    # The model's last op may round its result too, which a narrow output such as 0.5 ± 0.01 feels.
    rounded = [each.to(dtype).float().where(each.abs() < torch.finfo(dtype).max, each) for each in floors]
    floor_distance = torch.stack([_distance(each, exact) for each in rounded]).nan_to_num(0, 0, 0).max()
    is_whole = (exact == exact.round()) & (exact.abs() < 1e7) & (floors[0] == exact)
    gap = (low - exact).abs()  # a larger one is another value, as when boxes change places, and no rounding
    changed = is_whole & (gap >= 0.5) & (gap <= 2 * torch.finfo(dtype).eps * exact.abs())
    # A single changed value, such as -10000, is a mask.
    are_several = exact.where(changed, -math.inf).max() > exact.where(changed, math.inf).min()
    ties = [(each == each.max()).sum() for each in (low, *floors)]
    constant = exact.max() == exact.min()
    return [
        *(_distance(low, exact), floor_distance, changed.sum() * are_several, constant),
        *(ties[0], torch.stack(ties[1:]).max(), low.max()),
        _distance(exact.to(dtype).float(), exact) * (exact.abs().min() > LARGE_OFFSET),
    ]


def as_share(value: float) -> str:
    return f"{value:,.0%}" if value >= 0.1 else f"{value:.1%}" if value >= 0.001 else f"{value:.2%}"


class Judge:
    """Holds fp32's outputs and the floor's. Until there is a floor, fp32's own outputs stand in for it."""

    def __init__(self, exact: list[Output], dtype: torch.dtype, is_training: bool) -> None:
        self.exact, self._dtype, self._is_training = exact, dtype, is_training
        self.floors: list[list[Output]] = []

    def compare(self, low: list[Output], ratio: float = FAILING_RATIO) -> Agreement:
        floors = [each for each in self.floors if len(each) == len(self.exact)] or [self.exact]
        if len(low) != len(self.exact):
            is_usual = any(len(each) != len(self.exact) for each in self.floors)
            return Agreement(None if is_usual else Symptom("shape", "it gave other outputs than in fp32"))
        rows = [
            self._figures(low[i], each, [floor[i] for floor in floors]) for i, each in enumerate(self.exact)
        ]
        numbers = iter(read([figure for row in rows for figure in row]))
        verdicts = [
            self._verdict(low[i], each, [floor[i] for floor in floors], [next(numbers) for _ in row], ratio)
            for i, (each, row) in enumerate(zip(self.exact, rows, strict=True))
        ]
        ratios = [each.ratio for each in verdicts if each.ratio is not None and self.floors]
        return Agreement(
            next((each.symptom for each in verdicts if each.symptom), None),
            max((each.distance for each in verdicts), default=0.0),
            max(ratios, default=None),
            all(each.is_constant for each in verdicts),
            all(each.is_finite_in_fp32 for each in verdicts),
        )

    def _figures(self, low: Output, exact: Output, floors: list[Output]) -> list[Tensor]:
        peaks = [low.largest, exact.largest]
        others = [each.values for each in floors if each.shape == exact.shape]
        if low.shape != exact.shape or not others or not exact.values.numel():
            return peaks
        if exact.values.is_floating_point():
            return peaks + _float_figures(low.values.float(), exact.values, others, self._dtype)
        wrong = [(each != exact.values).sum() for each in (low.values, *others)]
        return [*peaks, wrong[0], torch.stack(wrong[1:]).max()]

    def _verdict(
        self, low: Output, exact: Output, floors: list[Output], numbers: list[float], ratio: float
    ) -> Agreement:
        name = short_name(self._dtype)
        low_peak, exact_peak, *figures = numbers
        if not exact_peak < math.inf:
            return Agreement(is_finite_in_fp32=False)
        if not low_peak < math.inf:
            return Agreement(Symptom("non-finite", f"its output was not finite in {name}"), math.inf)
        if not figures:
            return Agreement(_shape_symptom(low, exact, floors, name))
        size = exact.values.numel()
        if len(figures) == 2:
            wrong, usual = figures
            if (
                wrong > 0.75 * ratio * usual + ratio / 2
                and wrong >= LEAST_SHARE * size * ratio / FAILING_RATIO
            ):
                text = f"{as_share(wrong / size)} of the whole numbers that it returns differed from fp32's"
                return Agreement(Symptom("whole-numbers", text))
            return Agreement()
        distance, floor, changed, is_constant, ties, usual_ties, top, own_rounding = figures
        distance = distance if math.isfinite(distance) else math.inf
        measured = distance / (floor + NEGLIGIBLE)
        symptom = None
        if math.isinf(distance):
            symptom = Symptom("non-finite", f"its output was not finite in {name}")
        elif measured > ratio:
            explained = f"rounding its weights' products explains {as_share(floor)}"
            symptom = Symptom(
                "distance", f"its output was {as_share(distance)} away from fp32's, and {explained}"
            )
        elif changed:
            symptom = Symptom(
                "whole-numbers", f"{name} changed {changed:,.0f} of the whole numbers in its output"
            )
        elif ties >= max(LEAST_TIES, LEAST_SHARE * size) and ties > 4 * usual_ties and self._ties_matter(top):
            symptom = Symptom("ties", f"{name} rounded its {ties:,.0f} highest outputs to the same value")
        elif min(own_rounding, distance) > SWAMPED * ratio / FAILING_RATIO:
            text = f"its outputs vary so little around a large value that {name} rounds it away"
            symptom = Symptom("offset", text)
        return Agreement(symptom, distance, measured, bool(is_constant))

    def _ties_matter(self, top: float) -> bool:
        """Scores get ranked in evaluation. In training only a probability of exactly 1 harms, in a log."""
        return top == 1 or not self._is_training


def _shape_symptom(low: Output, exact: Output, floors: list[Output], name: str) -> Symptom | None:
    """A detector may keep a box more or fewer through ordinary rounding, which the floor then shows too."""

    def gap(output: Output) -> int:
        sizes = zip(output.shape, exact.shape, strict=False)
        return sum(abs(size - wanted) for size, wanted in sizes)

    usual = max(map(gap, floors))
    if gap(low) <= 3 * usual + LEAST_SHARE * max(exact.shape, default=0):
        return None
    return Symptom(
        "shape", f"an output had the shape {list(low.shape)} in {name} and {list(exact.shape)} in fp32"
    )
