"""What benchmarks/sweep.py runs. Each suite yields (name, build); build() gives that name's cases."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten


@dataclass(frozen=True)
class Case:
    """`forward(dtype)` computes on fresh inputs, of which those that the case picks are in `dtype`."""

    label: str
    forward: Callable[[torch.dtype], Any]


def is_fp32(value):
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def mixtures(inputs):
    """Which fp32 inputs arrive in 16 bits, as if from a layer: none, all, each alone, all but the first."""
    places = tuple(i for i, leaf in enumerate(tree_leaves(inputs)) if is_fp32(leaf))
    return list(dict.fromkeys([(), places, *((place,) for place in places[:4]), places[1:]]))


def fresh(inputs, lowered, dtype):
    """A copy of the inputs that an op may overwrite, with those at the places `lowered` in `dtype`."""
    leaves, spec = tree_flatten(inputs)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            copy = leaf.detach().requires_grad_(leaf.requires_grad).clone()
            leaves[place] = copy.to(dtype) if place in lowered else copy
    return tree_unflatten(leaves, spec)
