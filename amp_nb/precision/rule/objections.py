"""Says why one call of an op may not run in 16 bits. The table lists ops, and these are its conditions."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.modules import has_weights
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.rule import table
from amp_nb.precision.rule.frames import Frame, Origin
from amp_nb.precision.rule.table import Kind, Op
from amp_nb.precision.widening import cast_target, is_beyond
from amp_nb.state.containers import HALVES

LEAST_FEATURES = 4  # a narrower Linear gains nothing, and holds raw coordinates or final scores
_SMALLEST_FP16 = torch.finfo(torch.float16).smallest_normal


def objection(frame: Frame, op: Op, operands: list[Tensor], args: Args, kwargs: Kwargs) -> str | None:
    """A word or two for the report; None if the op may run as autocast has it."""
    if op.kind is Kind.PRODUCT:
        return _against_product(frame, op, operands)
    if op.kind is Kind.CAST:
        return "a cast to 16 bits" if _rounds_unknown_values(frame, args, kwargs) else None
    dtype = kwargs.get("dtype") or next((each.dtype for each in operands if each.dtype in HALVES), None)
    if op.kind is Kind.UNLISTED and any(each.dtype in HALVES for each in operands[:1]):
        dtype = operands[0].dtype if dtype not in (torch.float32, torch.float64) or op.in_place else dtype
    if dtype not in HALVES:
        return op.name if op.name in table.NEVER_UNDER_AUTOCAST else None
    if _autocast_widens(frame.treatment.device, op, operands, kwargs):
        return None
    return None if _is_safe(frame, op, operands, (*args, *kwargs.values()), dtype) else _in_words(op)


def _in_words(op: Op) -> str:
    return "indexing" if op.name in ("getitem", "setitem") else op.name


def _autocast_widens(device: str, op: Op, operands: list[Tensor], kwargs: Kwargs) -> bool:
    if op.name not in table.WIDENED_BY_AUTOCAST.get(device, ()) or op.in_place:
        return False
    is_plain = kwargs.get("dtype") is None and kwargs.get("out") is None
    return is_plain and operands[0].device.type == device and torch.is_autocast_enabled(device)


def _is_safe(frame: Frame, op: Op, operands: list[Tensor], values: Args, dtype: torch.dtype) -> bool:
    if op.kind is Kind.UNLISTED:
        return False
    if op.kind is Kind.LOOK_UP:
        # The backward pass adds up the gradients of repeated indices.
        indices = values[1] if op.name == "getitem" and type(values[1]) is tuple else values[1:2]
        gathers = any(isinstance(x, Tensor) and x.dim() and x.dtype is not torch.bool for x in indices)
        return op.name == "embedding" or not gathers or frame.origin_of(operands[0]) is Origin.WEIGHTS
    if op.name in ("tensor", "new_tensor"):
        data = values[op.name == "new_tensor"]
        masks = (0, 1, -1, math.inf, -math.inf, torch.finfo(dtype).min)
        return (type(data) in (list, tuple) and not data) or (type(data) in (int, float) and data in masks)
    if op.name in table.ARITHMETIC:
        return _is_safe_arithmetic(frame, op, operands, values, dtype)
    if op.name in table.SELECTIONS or op.name in table.OVERWRITES or op.kind is Kind.CONSTANT:
        sources = operands[op.kind is Kind.CONSTANT or op.name in table.OVERWRITES :]
        # Where the result takes the 16-bit operand's dtype, a wider value would be rounded.
        rounds = any(_is_wide(x) and (op.name in table.OVERWRITES or not x.dim()) for x in sources)
        return not rounds and not any(_is_out_of_range(each, dtype) for each in values)
    return frame.has_scores if op.name == "softmax" else True


def _is_safe_arithmetic(
    frame: Frame, op: Op, operands: list[Tensor], values: Args, dtype: torch.dtype
) -> bool:
    numbers = [each for each in values if not isinstance(each, Tensor) and isinstance(each, Real)]
    if any(_is_out_of_range(each, dtype) for each in numbers):
        return False
    if any(not each.is_floating_point() and each.dtype is not torch.bool for each in operands):
        return False  # whole numbers are positions, counts or codes
    if op.name == "add":
        if op.in_place and frame.origin_of(operands[0]) is Origin.CONSTANT:
            return False  # it starts a running sum
        # Beside a number, the value itself is rounded away. Adding 1 makes a gain, as in `x * (1 + scale)`.
        adds_number = len(operands) == 1 and any(each not in (0, 1) for each in numbers)
        return not adds_number and not any(_is_wide(each) and not each.dim() for each in operands)
    if op.name == "div":
        return operands[0] is values[0] and all(_is_wide(x) and not x.dim() for x in operands[1:])
    is_square = op.name == "square" or (len(operands) == 2 and operands[0] is operands[1])
    if op.name == "pow" and (
        len(operands) > 1 or operands[0] is not values[0] or numbers[:1] not in ([2], [3])
    ):
        return False
    return dtype is torch.bfloat16 or not (is_square or op.name == "pow")  # fp16 overflows from 256 squared


def _is_wide(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.float64)


def _is_out_of_range(value: Any, dtype: torch.dtype) -> bool:
    underflows = dtype is torch.float16 and isinstance(value, float) and 0 < abs(value) < _SMALLEST_FP16
    return underflows or is_beyond(value, dtype)


def _rounds_unknown_values(frame: Frame, args: Args, kwargs: Kwargs) -> bool:
    """`t.to(x.dtype)` is harmless in fp32. An activation or a weight that was widened may go back to 16 bits."""
    source = args[0]
    if cast_target(args, kwargs) is not frame.treatment.dtype or source.dtype in (*HALVES, torch.bool):
        return False
    return frame.origin_of(source) is None or not source.is_floating_point()


def _against_product(frame: Frame, op: Op, operands: list[Tensor]) -> str | None:
    if op.name in table.ATTENTION or op.name in table.RECURRENT or len(operands) < 2:
        return None
    factors = operands[1:3] if op.name in ("addmm", "baddbmm") else operands[:2]
    if factors[0].device.type != frame.treatment.device or factors[0].dtype not in (torch.float32, *HALVES):
        return None
    if not torch.is_autocast_enabled(frame.treatment.device):  # the module has seen to it itself
        return None
    origins = [frame.origin_of(each) for each in (operands if op.name == "einsum" else factors)]
    weights = [each for each, origin in zip(factors, origins, strict=False) if origin is Origin.WEIGHTS]
    if op.name in table.LAYERS and not weights and _is_layer(frame):  # its weight was computed elsewhere
        weights = factors[1:]
    if any(each.dim() <= 2 and min((*each.shape, 1)[:2]) < LEAST_FEATURES for each in weights[-1:]):
        return f"fewer than {LEAST_FEATURES} inputs or outputs"
    if weights or Origin.WEIGHTS in origins:
        return None
    has_heads = factors[0].dim() >= 4 and all(each is Origin.ACTIVATION for each in origins)
    frame.has_scores = True
    return None if has_heads or any(x.dtype in HALVES for x in operands) else "a product without a weight"


def _is_layer(frame: Frame) -> bool:
    module = frame.module  # reading its `weight` would run a parametrization, which may have effects
    return module is not None and ("weight" in vars(module) or has_weights(module))


def follow(frame: Frame, op: Op, operands: list[Tensor], result: Any) -> None:
    """Passes the origin of an op's operands on to its result."""
    if operands and frame.origin_of(operands[0]) is Origin.CONSTANT and op.kind is not Kind.CONSTANT:
        frame.set_origin(operands[0], None)
    for each in result if isinstance(result, tuple) else (result,):
        if isinstance(each, Tensor) and (each.dtype is torch.float32 or each.dtype in HALVES):
            frame.set_origin(each, _origin_of_result(frame, op, operands, each))


def _origin_of_result(frame: Frame, op: Op, operands: list[Tensor], result: Tensor) -> Origin | None:
    if op.kind is Kind.CONSTANT:
        return Origin.CONSTANT
    origins = [(frame.origin_of(each), each) for each in operands if each.dim()]
    if op.name != "embedding" and (op.kind is Kind.LOOK_UP or any(x is Origin.WEIGHTS for x, _ in origins)):
        # Such as a masked or normalised weight, or several that were joined.
        is_reshaped = any(x is Origin.WEIGHTS and y.dim() > 1 and y.shape == result.shape for x, y in origins)
        is_looked_up = op.kind is Kind.LOOK_UP and frame.origin_of(operands[0]) is Origin.WEIGHTS
        if is_reshaped or is_looked_up or (origins and all(x is Origin.WEIGHTS for x, _ in origins)):
            return Origin.WEIGHTS
    # A sine is rounded like an activation.
    if op.name in ("sin", "cos", "embedding") or result.dtype in HALVES:
        return Origin.ACTIVATION
    sources = origins[:1] if op.kind is Kind.CAST else origins
    return Origin.ACTIVATION if any(x is Origin.ACTIVATION or y.dtype in HALVES for x, y in sources) else None
