"""Keeps an optimizer's state in the dtype and layout of its weights while a run changes how it steps."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_COUNTERS = ("step", "eta", "mu", "mu_product")
_OWN_DTYPES = ("bitsandbytes.", "torchao.")  # their state is quantized, whatever the weights' dtype
State = dict[str, Any]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _keeps_own_dtypes(optimizer: Optimizer) -> bool:
    return any(each.__module__.startswith(_OWN_DTYPES) for each in type(optimizer).__mro__)


def _states_of(optimizer: Optimizer) -> list[dict[Tensor, State]]:
    """A wrapper such as Lookahead shares its groups with the optimizer inside, but not its state."""
    optimizers = [optimizer]
    for each in optimizers:
        optimizers += [x for x in vars(each).values() if isinstance(x, Optimizer) and x not in optimizers]
    states = {id(each.state): each.state for each in optimizers}
    for each in filter(_keeps_own_dtypes, optimizers):
        states.pop(id(each.state), None)
    return list(states.values())


def _following(optimizer: Optimizer, weights: Iterable[Tensor]) -> Iterator[tuple[Tensor, State, str]]:
    """Each piece of state that follows its weight's dtype, as (weight, that weight's state, its key)."""
    for weight, states in product(weights, _states_of(optimizer)):
        state = states.get(weight, {})
        for name in state:
            if _follows(weight, name, state[name]):
                yield weight, state, name


def _follows(weight: Tensor, name: str, value: object) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    return name not in _COUNTERS and (value.dim() > 0 or weight.dim() == 0)


def match_state(optimizer: Optimizer, weights: Iterable[Tensor], dtype: torch.dtype | bool = True) -> None:
    """Give these weights' state their layout, and `dtype`: True means the weights', and False its own.

    A fused step pairs values by their place in memory, so the layouts must agree.
    """
    for weight, state, name in _following(optimizer, weights):
        value = state[name]
        wanted = dtype if isinstance(dtype, torch.dtype) else weight.dtype if dtype else value.dtype
        if (
            value.layout is torch.strided
            and value.shape == weight.shape
            and value.stride() != weight.stride()
        ):
            state[name] = torch.empty_like(weight, dtype=wanted, device=value.device).copy_(value)
        else:
            state[name] = value.to(wanted)


def round_state(
    optimizer: Optimizer, weights: Iterable[Tensor], copy: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Bring the state to its weights' dtype, through `copy(narrow, wide)`."""
    for weight, state, name in _following(optimizer, weights):
        if state[name].dtype != weight.dtype:
            state[name] = copy(torch.empty_like(state[name], dtype=weight.dtype), state[name])
