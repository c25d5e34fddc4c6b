"""What a model's call is given, and which calls are alike."""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor, nn

from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.rule.branches import has_users_branch
from amp_nb.state.containers import leading_tensors
from amp_nb.state.learnt import Learnt


def first_input(args: Args, kwargs: Kwargs) -> Tensor | None:
    first = kwargs.get("input_ids", args[0] if args else None)
    if not isinstance(first, Tensor):
        first = next(leading_tensors((args, kwargs)), None)
    return None if first is None or first.is_nested else first


def batch_shape(args: Args, kwargs: Kwargs) -> tuple[int, ...]:
    first = first_input(args, kwargs)
    return () if first is None else tuple(first.shape)


def kind_of_call(run: Context, args: Args, kwargs: Kwargs) -> Hashable:
    """Equal for calls in which one model computes in the same dtypes, whatever the size of the batch."""
    plan = run.plan
    settings = replace(plan.request, precision=plan.precision, device=plan.device, quiet=False)
    cures = frozenset((each.module, each.change) for each in run.cures)
    # The cell may have an autocast block of its own around the call.
    autocast = torch.is_autocast_enabled(plan.device) and torch.get_autocast_dtype(plan.device)
    tensors = tuple((each.dtype, each.device, each.requires_grad) for each in leading_tensors((args, kwargs)))
    options = tuple(x if type(x) in (bool, str) else type(x).__name__ for x in (*args, *kwargs.values()))
    return settings, cures, autocast, torch.is_grad_enabled(), tensors, tuple(kwargs), options


def recallable(run: Context, model: nn.Module) -> Learnt:
    """Nothing, if the user's own code in it has a branch: any variable may send it another way in this cell."""
    return {} if run.models.recalled(model, has_users_branch) else run.models.learnt(model)


def is_batch_first(run: Context) -> bool:
    return all(run.models.recalled(model, _has_batch_first) for model in run.models.with_weights())


def _has_batch_first(model: nn.Module) -> bool:
    return all(vars(each).get("batch_first", True) for each in model.modules())
