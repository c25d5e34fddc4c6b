"""Chooses how each optimizer steps its 16-bit weights, so that small updates are not rounded away."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Optimizer

from amp_nb.compat.distributed import has_group
from amp_nb.core.context import Context
from amp_nb.precision.weights.rounding import spacing
from amp_nb.precision.weights.stepping import Method, can_step_in_groups
from amp_nb.spec.report import Cure
from amp_nb.state.containers import HALVES, short_name

# What a weight needs beyond its 16 bits to train in fp32: the copy, its gradient, and Adam's two averages.
_EXTRA_BYTES = 16
_MAX_SAMPLED, _MAX_VALUES = 16, 1024
_MAX_SHARE_LOST = 0.1
MASTER, STOCHASTIC = "fp32 master weights", "stochastic rounding"


def keeps_small_updates(run: Context) -> bool:
    """Whether 16-bit weights have got an fp32 copy or stochastic rounding."""
    return any(cure.change in (MASTER, STOCHASTIC) for cure in run.cures)


def may_cure(run: Context) -> bool:
    """Not in a process group: DistributedDataParallel stops averaging a weight whose dtype has changed."""
    return run.plan.request.heal and not has_group()


def has_room(run: Context, weights: list[Tensor]) -> bool:
    """Half of the free memory is left for activations, which may not have been seen yet."""
    capacity, used = run.backend.memory_capacity(), run.backend.memory()
    if capacity is None or used is None:
        return True
    return sum(each.numel() for each in weights) * _EXTRA_BYTES <= (capacity - used) / 2


def least_rate(weights: list[Tensor]) -> float:
    """Adam and its kind move a weight by the learning rate at most. Below this one, many weights cannot move."""
    gaps = []
    for weight in weights[:: max(len(weights) // _MAX_SAMPLED, 1)]:
        # An odd stride, which does not stay in one column of a matrix.
        values = weight.detach().flatten()[:: weight.numel() // _MAX_VALUES | 1].float()
        gaps.append(spacing(values, weight.dtype).cpu())
    return torch.cat(gaps).quantile(1 - _MAX_SHARE_LOST).item() / 2


def loses_updates(optimizer: Optimizer, least_rate: float) -> bool:
    """SGD's updates are the rate times gradients that shrink, and Adafactor picks its own rates, which are small."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    is_small = (not isinstance(rate, int | float) or 0 < rate < least_rate for rate in rates)
    return isinstance(optimizer, SGD) or any(is_small)


@dataclass
class _Known:
    steps: int = 0
    least_rate: float | None = None  # read once, since reading waits for the device
    cure: Method | None = None
    is_reported: bool = False


class SmallUpdates:
    def __init__(self, run: Context) -> None:
        self._run = run
        self._known: weakref.WeakKeyDictionary[Optimizer, _Known] = weakref.WeakKeyDictionary()

    def method(self, optimizer: Optimizer, weights: list[Tensor], home: torch.dtype) -> Method:
        """For the step that is starting. `home` is the dtype that the user gave these weights."""
        run, plan = self._run, self._run.plan
        if isinstance(optimizer, LBFGS):
            return Method.PLAIN
        if plan.policy.has_master:
            return Method.MASTER
        known = self._known.setdefault(optimizer, _Known())
        known.steps += 1
        due = [each for each in weights if each.grad is not None] if known.cure is None else []
        narrow = [each for each in due if each.dtype in HALVES and each.numel()]
        if narrow and may_cure(run) and self._loses_updates(optimizer, known, narrow):
            known.cure = self._cure(optimizer, narrow)
            if known.cure is not None:
                self._report(known, narrow[0], narrow[0].dtype, known.cure)
        elif due and not narrow and not known.is_reported and not plan.casts_weights and home in HALVES:
            self._report(known, due[0], home, Method.MASTER)  # they became fp32 at the model's first call
        return known.cure or (
            Method.WIDENED if plan.casts_weights and run.dtype is torch.float16 else Method.PLAIN
        )

    def _loses_updates(self, optimizer: Optimizer, known: _Known, weights: list[Tensor]) -> bool:
        run, is_loaded = self._run, not self._run.plan.casts_weights
        if run.plan.device == "xla":  # a look at the values would cost a graph
            return is_loaded
        if is_loaded and any(each.dtype is torch.float16 for each in weights):
            return True  # Adam gives NaN in fp16 at any rate
        if known.least_rate is None and not run.backend.busy_capturing():
            with run.working():
                known.least_rate = least_rate(weights)
        return loses_updates(optimizer, known.least_rate or 0)

    def _cure(self, optimizer: Optimizer, weights: list[Tensor]) -> Method | None:
        run = self._run
        if run.plan.casts_weights:  # no master copy: these precisions are chosen to save its memory
            in_groups = can_step_in_groups(optimizer) and run.dtype is not torch.float16
            return Method.STOCHASTIC_IN_GROUPS if in_groups else Method.STOCHASTIC
        if has_room(run, weights):
            return Method.MASTER
        return Method.STOCHASTIC_IN_GROUPS if can_step_in_groups(optimizer) else None

    def _report(self, known: _Known, weight: Tensor, dtype: torch.dtype, cure: Method) -> None:
        run, change = self._run, MASTER if cure is Method.MASTER else STOCHASTIC
        known.is_reported = True
        owners = (x for x in run.models.with_weights() if any(each is weight for each in x.parameters()))
        name = next((run.models.place(owner).variable for owner in owners), "weights")
        if not any((each.module, each.change) == (name, change) for each in run.cures):
            reason = f"{short_name(dtype)} weights round away the optimizer's small updates"
            run.cures.append(Cure(name, change, known.steps, reason=reason))
