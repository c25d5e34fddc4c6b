"""Runs one op in fp32 although some of its operands have 16 bits."""

from collections.abc import Callable
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from amp_nb.state.containers import HALVES

# A larger 16-bit weight is widened in pieces, since a whole fp32 copy of an output layer can fill a GPU.
MAX_WIDENED_VALUES = 2**20
_IN_PLACE_OPERATORS = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__imod__",
    "__ipow__",
}
_KEEP_THEIR_OPERANDS = {"to", "type_as", "view_as", "expand_as", "reshape_as", "embedding", "__getitem__"}


def written_by(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call changes in place, going by torch's naming."""
    name = getattr(function, "__name__", "").partition(".")[0]
    in_place = (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_OPERATORS
    target = kwargs.get("out")
    if target is None and (in_place or kwargs.get("inplace") or name == "__set__"):
        target = args[0] if args else next(iter(kwargs.values()), None)
    return [
        each
        for each in (target if isinstance(target, list | tuple) else [target])
        if isinstance(each, Tensor)
    ]


def operands_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    values = (*args, *kwargs.values())
    flat = (each for value in values for each in (value if type(value) in (list, tuple) else [value]))
    return [each for each in flat if isinstance(each, Tensor)]


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALVES else value
    return type(value)(map(widened, value)) if type(value) in (list, tuple) else value


def call_widened(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An op on a single tensor, such as a view, stays as it is: the op that uses its result widens that."""
    __tracebackhide__ = True
    if type(function) is MethodWrapperType:
        result = function(*args, **kwargs)
        return (
            torch.float32 if isinstance(result, torch.dtype) and result in HALVES else result
        )  # x.to(w.dtype)
    operands, name = operands_of(args, kwargs), getattr(function, "__name__", "")
    if len(operands) < 2 or not any(each.dtype in HALVES for each in operands):
        return function(*args, **kwargs)
    if name in _KEEP_THEIR_OPERANDS:
        result = function(*args, **kwargs)
        return widened(result) if name == "embedding" else result
    if written := written_by(function, args, kwargs):  # such as a 16-bit cache, which keeps its dtype
        mixable, dtype = (torch.float32, *HALVES), written[0].dtype
        matched = (
            x.to(dtype) if isinstance(x, Tensor) and {x.dtype, dtype} <= set(mixable) else x for x in args
        )
        return function(*matched, **kwargs)
    if function is functional.linear and not kwargs and args[1].dim() == 2 and args[1].dtype in HALVES:
        return _linear_in_pieces(*args)
    wide = widened(args)
    result = function(*wide, **{key: widened(each) for key, each in kwargs.items()})
    if name == "batch_norm":  # it has updated the widened copies of its running statistics
        for statistics, updated in zip(args[1:3], wide[1:3], strict=True):
            if statistics is not updated:
                statistics.copy_(updated)
    return result


def _linear_in_pieces(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = max(MAX_WIDENED_VALUES // max(weight.shape[1], 1), 1)
    inputs = widened(inputs)
    pieces = [functional.linear(inputs, piece.float()) for piece in weight.split(rows)]
    output = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
    return output if bias is None else output + bias
