"""How large each layer's activations and gradients are, measured in fp32 where nothing is clipped."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import node_of, walk
from amp_nb.core.context import Proceed
from amp_nb.diagnose.replay import Replay
from amp_nb.state.containers import floats_in

LOWEST = -150  # an exponent of two
# A value under half the least number of a dtype rounds to zero.
ZERO_BELOW = {"fp16": -25, "bf16": -134}
MAX_VALUES = 1 << 20


@dataclass
class Magnitudes:
    """The finite values other than zero, counted by exponent."""

    counts: Counter[int] = field(default_factory=Counter)
    peak: float = 0.0

    def add(self, tensor: Tensor) -> None:
        values = tensor.detach().flatten().float().abs().nan_to_num(0, 0, 0)
        self.peak = max(self.peak, values.max().item())
        values = values[:: len(values) // MAX_VALUES * 2 + 1].cpu()
        exponents = values[values > 0].frexp().exponent - 1 - LOWEST
        counts = exponents.bincount().tolist()
        self.counts.update({index + LOWEST: count for index, count in enumerate(counts) if count})

    def summary(self, scale: float = 1.0) -> dict[str, Any] | None:
        """`scale` multiplies the values before they meet fp16."""
        total = self.counts.total()
        if not total:
            return None
        limits = {**ZERO_BELOW, "fp16_scaled": ZERO_BELOW["fp16"] - math.log2(scale)}
        lost = {
            name: sum(n for e, n in self.counts.items() if e < least) / total
            for name, least in limits.items()
        }
        return {"peak": self.peak, "exponents": sorted(map(list, self.counts.items())), "underflow": lost}


def measure(replay: Replay, seeds: dict[int, Tensor], into: dict[int, Magnitudes]) -> None:
    """Add each module's activations, or given the output's gradients `seeds` its gradients, by module id."""

    def add(module: nn.Module, values: Tensor | None) -> None:
        if values is not None and floats_in(values):
            into.setdefault(id(module), Magnitudes()).add(values)

    def around(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed) -> Any:
        output = proceed(module, args, kwargs)
        for first in floats_in(output)[:1]:
            if not seeds:
                add(module, first)
            elif first.requires_grad:
                first.register_hook(lambda gradient: add(module, gradient))
        return output

    def backward(output: Any) -> None:
        pairs = [
            (each, seeds[index].to(each))
            for index, each in enumerate(floats_in(output))
            if index in seeds and each.requires_grad and each.shape == seeds[index].shape
        ]
        if pairs:
            _backward_only_for_hooks([each for each, _ in pairs], [seed for _, seed in pairs])

    replay.forward(torch.float32, around=around, then=backward if seeds else None)


def _backward_only_for_hooks(outputs: list[Tensor], seeds: list[Tensor]) -> None:
    """The weights are the replay's own copies, but a forward may use other leaves too."""
    graph = walk(map(node_of, outputs))
    if not graph.functions:
        torch.autograd.grad(outputs, graph.leaves, seeds, retain_graph=True, allow_unused=True)
        return
    earlier = [leaf.grad for leaf in graph.leaves]  # a re-entrant checkpoint refuses autograd.grad
    try:
        for leaf in graph.leaves:
            leaf.grad = None
        torch.autograd.backward(outputs, seeds, retain_graph=True)
    finally:
        for leaf, gradient in zip(graph.leaves, earlier, strict=True):
            leaf.grad = gradient
