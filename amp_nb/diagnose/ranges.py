"""How large each layer's outputs and their gradients are, measured in fp32 where nothing is clipped."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.core.context import Proceed, Wrapper
from amp_nb.core.events import Args, Kwargs
from amp_nb.diagnose import gradients
from amp_nb.diagnose.replay import Replay
from amp_nb.precision.scaling.gradients import largest
from amp_nb.state.containers import floats_in

LOWEST = -150  # an exponent of two
# A value under half of a dtype's least number rounds to zero.
ZERO_BELOW = {"fp16": -25, "bf16": -134}
MAX_VALUES = 1 << 13  # counted from each tensor, spread evenly over it


@dataclass
class Magnitudes:
    """The finite values other than zero, counted by exponent."""

    counts: Counter[int] = field(default_factory=Counter)
    peak: float = 0.0

    def add(self, tensor: Tensor) -> None:
        values = tensor.detach().flatten()[:: tensor.numel() // MAX_VALUES | 1]
        values = values.float().abs().nan_to_num(0, 0, 0).cpu()
        peak = largest([tensor])
        self.peak = max(self.peak, peak if math.isfinite(peak) else values.max().item())
        exponents = values[values > 0].frexp().exponent - 1 - LOWEST
        counts = exponents.bincount().tolist()
        self.counts.update({index + LOWEST: count for index, count in enumerate(counts) if count})

    def lost_in_fp16(self, scale: float) -> float:
        return self._share_below(ZERO_BELOW["fp16"] - math.log2(scale))

    def summary(self, scale: float = 1.0) -> dict[str, object] | None:
        """`scale` multiplies the values before they meet fp16."""
        if not self.counts:
            return None
        lost = {name: self._share_below(exponent) for name, exponent in ZERO_BELOW.items()}
        return {
            "peak": self.peak,
            "exponents": sorted(map(list, self.counts.items())),
            "underflow": {**lost, "fp16_scaled": self.lost_in_fp16(scale)},
        }

    def _share_below(self, exponent: float) -> float:
        return sum(count for each, count in self.counts.items() if each < exponent) / (
            self.counts.total() or 1
        )


def measure_activations(replay: Replay, into: dict[int, Magnitudes]) -> None:
    """Add each module's output to its entry, by module id."""
    replay.forward(torch.float32, around=_on_outputs(into, Magnitudes.add))


def measure_gradients(replay: Replay, seeds: dict[int, Tensor], into: dict[int, Magnitudes]) -> None:
    """Add the gradient of each module's output to its entry. `seeds` are the real gradients of the model's outputs."""

    def add(magnitudes: Magnitudes, gradient: Tensor | None) -> None:
        for each in floats_in(gradient):
            magnitudes.add(each)

    def hook(magnitudes: Magnitudes, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(add, magnitudes))

    def backward(output: object) -> None:
        seeded = [
            (each, seeds.get(index)) for index, each in enumerate(floats_in(output)) if each.requires_grad
        ]
        if pairs := [(x, seed.to(x)) for x, seed in seeded if seed is not None and seed.shape == x.shape]:
            gradients.backward([each for each, _ in pairs], [seed for _, seed in pairs])

    replay.forward(torch.float32, around=_on_outputs(into, hook), then=backward)


def _on_outputs(into: dict[int, Magnitudes], use: Callable[[Magnitudes, Tensor], None]) -> Wrapper:
    def around(module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        output = proceed(module, args, kwargs)
        if id(module) in into and (outputs := floats_in(output)):
            use(into[id(module)], outputs[0])
        return output

    return around
