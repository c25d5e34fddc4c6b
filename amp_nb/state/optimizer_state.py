"""Keeps an optimizer's state in the dtype and layout of its weights while a run changes how it steps."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_COUNTERS = ("step", "eta", "mu", "mu_product")


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _states_of(optimizer: Optimizer) -> list[dict[Tensor, Any]]:
    """A wrapper such as Lookahead shares its groups with the optimizer inside, but not its state."""
    optimizers = [optimizer]
    for each in optimizers:
        optimizers += [x for x in vars(each).values() if isinstance(x, Optimizer) and x not in optimizers]
    return list({id(each.state): each.state for each in optimizers}.values())


def match_state(optimizer: Optimizer, weights: Iterable[Tensor], dtype: bool = True) -> None:
    """A fused step pairs values by their place in memory, so the layouts must agree."""
    for weight, states in product(weights, _states_of(optimizer)):
        state = states.get(weight, {})
        for name, value in state.items():
            if not isinstance(value, Tensor) or not value.is_floating_point():
                continue
            if name in _COUNTERS or (value.dim() == 0 and weight.dim() > 0):
                continue
            wanted = weight.dtype if dtype else value.dtype
            if (
                value.layout is torch.strided
                and value.shape == weight.shape
                and value.stride() != weight.stride()
            ):
                state[name] = torch.empty_like(weight, dtype=wanted, device=value.device).copy_(value)
            else:
                state[name] = value.to(wanted)
