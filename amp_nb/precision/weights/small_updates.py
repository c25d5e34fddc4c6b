"""Decides whether 16-bit weights would lose an optimizer's updates, and whether there is room to prevent it."""

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from amp_nb.core.context import Context
from amp_nb.precision.weights.rounding import spacing
from amp_nb.spec.report import Cure
from amp_nb.state.containers import short_name

# What a weight needs beyond its 16 bits to train in fp32: the copy, its gradient, and Adam's two averages.
_EXTRA_BYTES = 16
_MAX_SAMPLED, _MAX_VALUES, _ENOUGH_VALUES = 16, 1024, 32
_MAX_SHARE_LOST = 0.1
MASTER, STOCHASTIC = "fp32 master weights", "stochastic rounding"


def has_room(run: Context, weights: list[Tensor]) -> bool:
    """Half of the free memory is left for activations, which may not have been seen yet."""
    capacity, used = run.backend.memory_capacity(), run.backend.memory()
    if capacity is None or used is None:
        return True
    return sum(each.numel() for each in weights) * _EXTRA_BYTES <= (capacity - used) / 2


def in_process_group() -> bool:
    """DistributedDataParallel stops averaging the gradients of a weight whose dtype has changed."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def loses_updates(optimizer: Optimizer, weights: list[Tensor]) -> bool:
    """Whether many of the coming step's updates are under half the distance to the next 16-bit value.

    SGD moves a weight by the learning rate times its gradient. Adam and its kind move it by the rate at most.
    """
    rates = {id(each): group.get("lr") for group in optimizer.param_groups for each in group["params"]}
    dense = [each for each in weights if each.grad is not None and each.grad.layout is torch.strided]
    counts = []
    for weight in dense[:: max(len(dense) // _MAX_SAMPLED, 1)]:
        rate = rates[id(weight)]
        if rate is None or weight.grad is None:  # Adafactor picks its own, which are small
            return True
        values, gradient = _some_values(weight), _some_values(weight.grad).abs()
        update = (gradient if isinstance(optimizer, SGD) else gradient.sign()) * float(rate)
        lost = (update > 0) & (update < spacing(values, weight.dtype) / 2)
        counts.append(torch.stack([lost.sum(), (update > 0).sum()]).to(dense[0].device))
    lost_count, due = torch.stack(counts).sum(0).tolist() if counts else (0, 0)
    return due >= _ENOUGH_VALUES and lost_count > due * _MAX_SHARE_LOST


def _some_values(tensor: Tensor) -> Tensor:
    # An odd stride, which does not stay in one column of a matrix.
    return tensor.detach().flatten()[:: tensor.numel() // _MAX_VALUES | 1].float()


def report_cure(run: Context, weight: Tensor, dtype: torch.dtype, change: str, step: int) -> None:
    run.keeps_small_updates = True
    owners = (x for x in run.models.with_weights() if any(each is weight for each in x.parameters()))
    owner: nn.Module | None = next(owners, None)
    name = "weights" if owner is None else run.models.place(owner).variable
    if not any((each.module, each.change) == (name, change) for each in run.cures):
        reason = f"{short_name(dtype)} weights round away the optimizer's small updates"
        run.cures.append(Cure(name, change, step, reason=reason))
