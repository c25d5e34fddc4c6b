"""Keeps a few values of a few weights, to see later how they have changed. It copies no whole tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from amp_nb.compat.tensors import is_dense
from amp_nb.state.containers import is_readable

MAX_WEIGHTS, MAX_VALUES = 8, 256


@dataclass(frozen=True)
class _Sampled:
    key: int  # the weight's id. Even a weak reference would make torch.utils.swap_tensors refuse it.
    size: int
    positions: Tensor
    values: Tensor
    gradients: Tensor | None


def can_sample(weight: Tensor) -> bool:
    """Reading from any other device could cost a compile, and a subclass may be sharded or quantized."""
    return is_dense(weight) and weight.device.type in ("cpu", "cuda") and is_readable(weight)


class WeightSample:
    """Values spread evenly over each weight, and those with its highest and lowest gradient.

    It holds no weight, so each comparison is given the weights again.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        usable = list(filter(can_sample, weights))
        # An odd stride, because weights alternate: matrix and bias, or the two halves of a LoRA adapter.
        self._sampled = [_sample(each) for each in usable[:: -(len(usable) // MAX_WEIGHTS | 1)]]

    def __bool__(self) -> bool:
        return bool(self._sampled)

    def largest_gradients(self) -> list[Tensor]:
        """A scalar on the device for each weight that had one."""
        return [each.gradients.abs().max() for each in self._sampled if each.gradients is not None]

    def any_changed(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """A scalar for each weight. Weight decay and momentum also move values that have no gradient."""
        return [(now != each.values).any() for each, now in self._with_values_now(weights)]

    def growth(self, weights: Iterable[Tensor]) -> list[float]:
        """How many times larger each weight has become. One that began at zero is left out."""
        sizes = [
            (each.values.float().abs().max(), now.abs().max()) for each, now in self._with_values_now(weights)
        ]
        return [now.item() / before.item() for before, now in sizes if before > 0]

    def _with_values_now(self, weights: Iterable[Tensor]) -> list[tuple[_Sampled, Tensor]]:
        by_id = {id(each): each for each in weights}
        return [
            (each, weight.detach().take(each.positions))
            for each in self._sampled
            if (weight := by_id.get(each.key)) is not None
            and (weight.numel(), weight.device) == (each.size, each.positions.device)
        ]


def _sample(weight: Tensor) -> _Sampled:
    size = weight.numel()
    positions = torch.arange(0, size, size // MAX_VALUES | 1, device=weight.device)
    gradients = None
    if weight.grad is not None and weight.grad.layout is torch.strided:
        gradient = weight.grad.detach()
        # Most of an embedding's gradient is zero, so the even spread alone may find nothing.
        positions = torch.cat([positions, torch.stack([gradient.argmax(), gradient.argmin()])])
        gradients = gradient.take(positions)
    return _Sampled(id(weight), size, positions, weight.detach().take(positions), gradients)
