"""Runs one op in fp32 although some of its operands have 16 bits, and keeps no fp32 copy of them."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.autograd import call_saving_as, can_save_as
from amp_nb.compat.tensors import base_of, is_dense, tensors_among
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.rule import table
from amp_nb.precision.rule.table import Kind, Op
from amp_nb.state.containers import HALVES

Function = Callable[..., Any]
# A larger 16-bit weight is widened in pieces, since a whole fp32 copy of an output layer can fill a GPU.
MAX_WIDENED_VALUES = 2**20
LEAST_SAVED_VALUES = 256  # the fp32 copy of a smaller operand is not worth avoiding
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (*HALVES, torch.float32)}


def operands_of(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return tensors_among((*args, *kwargs.values()) if kwargs else args)


def cast_target(args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """The dtype that `to`, `type` or `type_as` is asked for."""
    targets = (each.dtype if isinstance(each, Tensor) else each for each in (*args[1:], *kwargs.values()))
    return next((each for each in targets if isinstance(each, torch.dtype)), None)


def is_beyond(value: Any, dtype: torch.dtype) -> bool:
    """Whether it is a number, such as a mask's -1e9, that fp32 holds and this dtype does not."""
    return isinstance(value, Real) and _LARGEST[dtype] < abs(float(value)) <= _LARGEST[torch.float32]


def call_in_fp32(device: str, op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """What it writes into a 16-bit tensor is rounded once."""
    was_enabled = torch.is_autocast_enabled(device)
    try:
        torch.set_autocast_enabled(device, False)
        return _without_autocast(op, function, args, kwargs)
    finally:
        torch.set_autocast_enabled(device, was_enabled)


def _without_autocast(op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
    if op.kind is Kind.CAST:
        return function(
            args[0], *map(_wide_target, args[1:]), **{k: _wide_target(v) for k, v in kwargs.items()}
        )
    if op.name == "multinomial":
        _refuse_non_finite(operands_of(args, kwargs)[0])
    if kwargs.get("dtype") in HALVES:
        kwargs = {**kwargs, "dtype": torch.float32}
    if not any(each.dtype in HALVES for each in operands_of(args, kwargs)):
        return function(*args, **kwargs)
    if op.kind is Kind.LOOK_UP and not _adds_up_gradients(op, args):
        return _widened(function(*args, **kwargs), [])
    target = args[0] if op.in_place and args else kwargs.get("out")
    if isinstance(target, list | tuple):  # writes into copies would be lost
        return function(*args, **kwargs)
    if isinstance(target, Tensor) and target.dtype in HALVES:
        return _into_16_bits(op, function, target, args, kwargs)
    if op.name == "linear" and not kwargs and args[1].dtype in HALVES and args[1].dim() == 2:
        return _linear_in_pieces(function, *args)
    return _on_wide_copies(function, args, kwargs, updates_statistics=op.name in table.NORMS)


def _wide_target(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in HALVES:
        return torch.empty(0, dtype=torch.float32, device=value.device)
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def _refuse_non_finite(probabilities: Tensor) -> None:
    """CUDA's kernel would end the process, where an error lets the call be cured and repeated."""
    is_at_risk = probabilities.is_cuda and torch.get_autocast_dtype("cuda") is torch.float16
    if is_at_risk and not torch.cuda.is_current_stream_capturing() and not probabilities.isfinite().all():
        raise RuntimeError("multinomial was given probabilities that are not finite")


def _adds_up_gradients(op: Op, args: Args) -> bool:
    gathers = op.name == "getitem" and bool(operands_of(args[1:], {}))
    return gathers and args[0].requires_grad and not isinstance(args[0], torch.nn.Parameter)


def _widened(value: Any, copies: list[tuple[Tensor, Tensor]]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_widened(each, copies) for each in value)
    if not isinstance(value, Tensor) or value.dtype not in HALVES:
        return value
    wide = next((wide for wide, source in copies if source is value), None)
    if wide is None:
        copies.append((wide := value.float(), value))
    return wide


def _on_wide_copies(function: Function, args: Args, kwargs: Kwargs, updates_statistics: bool = False) -> Any:
    copies: list[tuple[Tensor, Tensor]] = []
    wide_args, wide_kwargs = _widened(args, copies), {k: _widened(v, copies) for k, v in kwargs.items()}
    large = [
        (x, y)
        for x, y in copies
        if is_dense(x) and x.numel() >= LEAST_SAVED_VALUES and x.device.type != "xla"
    ]
    if large and can_save_as():
        result = call_saving_as(_source_among(large), lambda: function(*wide_args, **wide_kwargs))
        large.clear()  # the graph keeps the hooks
    else:
        result = function(*wide_args, **wide_kwargs)
    for wide, source in copies if updates_statistics else ():
        if source.dim() == 1 and not source.requires_grad and not isinstance(source, torch.nn.Parameter):
            source.data.copy_(wide)
    return result


def _source_among(copies: list[tuple[Tensor, Tensor]]) -> Callable[[Tensor], tuple[Tensor, Function] | None]:
    """For a tensor that backward needs: its 16-bit source, and how to make it again from that."""

    def find(saved: Tensor) -> tuple[Tensor, Function] | None:
        source = next((source for wide, source in copies if wide is saved or wide is base_of(saved)), None)
        layout = None if source is None else (saved.shape, saved.stride(), saved.storage_offset())
        return None if source is None or layout is None else (source, lambda x: x.float().as_strided(*layout))

    return find


def _linear_in_pieces(linear: Function, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = max(MAX_WIDENED_VALUES // max(weight.shape[1], 1), 1)
    if len(weight) <= rows or type(weight.data) is not Tensor:
        return _on_wide_copies(linear, (inputs, weight, bias), {})
    inputs = inputs.float()
    output = torch.cat([_on_wide_copies(linear, (inputs, piece), {}) for piece in weight.split(rows)], -1)
    return output if bias is None else output + bias


def _into_16_bits(op: Op, function: Function, target: Tensor, args: Args, kwargs: Kwargs) -> Any:
    if not op.in_place or op.name in table.OVERWRITES or op.name in table.SELECTIONS:
        # Not through an fp32 copy of the target, which may be a whole key-value cache.
        kept = 2 if op.name == "setitem" else 0
        fitted = (_fitted(each, target.dtype) for each in args[kept:])
        return function(*args[:kept], *fitted, **{k: _fitted(v, target.dtype) for k, v in kwargs.items()})
    wide = target.float()
    _on_wide_copies(function, (wide, *args[1:]), kwargs)
    return target.copy_(wide)


def _fitted(value: Any, dtype: torch.dtype) -> Any:
    """A mask's constant takes half of the range, so that a score or a second mask can be added to it."""
    limit = _LARGEST[dtype] / 2
    if is_beyond(value, dtype):
        return limit if value > 0 else -limit
    if not isinstance(value, Tensor) or value.dtype is dtype or value.dtype not in _LARGEST:
        return value
    if not value.dim() and not value.requires_grad:
        value = torch.where(value.isfinite() & (value.abs() > _LARGEST[dtype]), value.sign() * limit, value)
    return value.to(dtype)
