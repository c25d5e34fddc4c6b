"""Mask constants such as -1e9 that a 16-bit tensor cannot hold.

torch raises for some and turns others into -inf, which makes NaN of a row that is masked throughout.
"""

from typing import Any

import torch

from amp_nb.compat.dispatch import Args, Keys, Kwargs, Op, has_values
from amp_nb.precision.repairs.state import current, mark_compiled_graph, report
from amp_nb.state.containers import HALVES, short_name

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in HALVES}
_LARGEST_FP32 = torch.finfo(torch.float32).max
# A mask takes half of the range, so that a score or a second mask can be added to it.
_MASK_SHARE = 0.5


def fitted(op: str, value: Any, dtype: torch.dtype | None, share: float = _MASK_SHARE) -> Any:
    """A number or 0-dim constant that overflows the dtype, brought into range; anything else as it is."""
    if dtype not in _LARGEST:
        return value
    largest = _LARGEST[dtype]
    if isinstance(value, (int, float)):
        if not largest < abs(value) <= _LARGEST_FP32:
            return value
        replacement = largest * share if value > 0 else -largest * share
        report(op, f"used {replacement:.5g} for {value:.3g}, which {short_name(dtype)} cannot hold")
        return replacement
    if not isinstance(value, torch.Tensor) or value.ndim or value.requires_grad:
        return value
    if value.dtype not in (torch.float32, torch.float64, torch.int32, torch.int64):
        return value
    if has_values(value) and (value.is_cpu or _first_look(op, value)):
        number = value.item()
        if fitted(op, number, dtype, share) is number and value.is_cpu:
            return value
    mark_compiled_graph()
    overflows = (value.abs().float() > largest) & value.isfinite()
    return torch.where(overflows, value.sign().float() * (largest * share), value)


def _first_look(op: str, value: torch.Tensor) -> bool:
    """Reading an accelerator's tensor waits for the device. Only the report needs it, so once will do."""
    inspected = current().inspected
    if op in inspected or (value.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    inspected.add(op)
    return True


def fill(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """The last positional argument goes into a tensor like the first."""
    dtype = kwargs.get("dtype") or args[0].dtype
    if dtype in HALVES:
        args = (*args[:-1], fitted(op.name, args[-1], dtype))
    return op.resume(keys, args, kwargs)


def fill_second(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    return op.resume(keys, (args[0], fitted(op.name, args[1], args[0].dtype), *args[2:]), kwargs)


def bound(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """A bound beyond the range becomes the end of the range, where it leaves every finite value alone."""
    dtype = args[0].dtype
    if dtype in HALVES:
        args = (args[0], *(fitted(op.name, value, dtype, share=1.0) for value in args[1:]))
    return op.resume(keys, args, kwargs)


def where(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    condition, first, second = args
    if getattr(first, "dtype", None) in HALVES and (first.ndim or not isinstance(second, torch.Tensor)):
        second = fitted(op.name, second, first.dtype)
    elif getattr(second, "dtype", None) in HALVES and (second.ndim or not isinstance(first, torch.Tensor)):
        first = fitted(op.name, first, second.dtype)
    return op.resume(keys, (condition, first, second), kwargs)


def full(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """torch.full takes no tensor, so no autocast key leads to it: this is the device's own kernel."""
    return op.generic((args[0], fitted(op.name, args[1], kwargs.get("dtype"))), kwargs)
