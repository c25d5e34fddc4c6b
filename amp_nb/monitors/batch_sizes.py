"""How many samples and tokens a batch holds, from its shape alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from amp_nb.compat.loaders import batches_given, batches_in_all, nominal_batch_size
from amp_nb.core.events import Args, Kwargs
from amp_nb.state.containers import tensors_in


def first_input(args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    first = kwargs.get("input_ids", args[0] if args else None)
    if not isinstance(first, torch.Tensor):
        first = next(tensors_in((args, kwargs)), None)
    return None if first is None or first.is_nested else first


def samples_in_batch(iterator: Iterator[Any], batch: Any) -> int:
    """0 if unknown. The loader knows best, as a collate function may put the batch in any dimension."""
    nominal = nominal_batch_size(iterator)
    if nominal and batches_given(iterator) != batches_in_all(iterator):
        return nominal
    first = first_input((batch,), {})
    rows = first.shape[0] if first is not None and first.dim() else 0
    return min(rows or nominal, nominal) if nominal else rows


def is_batch_first(model: nn.Module) -> bool:
    return all(vars(each).get("batch_first", True) for each in model.modules())


def tokens_in(tensor: torch.Tensor) -> int:
    """A matrix of whole numbers is taken for token ids, padding included."""
    return tensor.numel() if tensor.dim() == 2 and tensor.dtype in (torch.int64, torch.int32) else 0
