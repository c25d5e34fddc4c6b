"""Runs one op of a watched module, in 16 bits or in fp32."""

from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.compiler import never_compiled, transparent
from amp_nb.compat.distributed import has_sharded_a_model
from amp_nb.compat.function_modes import TopMode
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.compat.stack import caller, module_of
from amp_nb.compat.tensors import may_be_a_weight
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.precision.rule.frames import Fp32, Frame, Function, Origin
from amp_nb.precision.rule.logits import COPYING_OPS, before_write, without_copy
from amp_nb.precision.rule.objections import follow, objection
from amp_nb.precision.rule.table import Kind, Op, op_of
from amp_nb.precision.scaled_products import is_frozen_matrix, scaled_product
from amp_nb.precision.widening import call_in_fp32, operands_of
from amp_nb.state.containers import HALVES

_ATTRIBUTE = Op("attribute", Kind.IGNORED, False)


class OpMode(TopMode):
    """On torch's stack only while a watched module's own code runs."""

    @transparent
    def __torch_function__(self, function: Function, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or (frame := THREAD.frame) is None or frame.module is None:
            return function(*args, **(kwargs or {}))
        if type(function) is MethodWrapperType and function.__name__ == "__get__":  # such as `x.shape`
            return function(*args)
        return _in_frame(frame, function, args, kwargs or {})


@never_compiled
def _in_frame(frame: Frame, function: Function, args: Args, kwargs: Kwargs) -> Any:
    if THREAD.where != INSIDE:
        return function(*args, **kwargs)
    op = _ATTRIBUTE if type(function) is MethodWrapperType else op_of(function)
    if op.in_place and any(map(may_be_a_weight, operands_of(args[:1], {} if args else kwargs))):
        torch.clear_autocast_cache()
        frame.stays_watched = True  # so that no stale copy of the weight is used
    return frame.treatment.run_op(frame, op, function, args, kwargs)


def run_op(frame: Frame, op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
    if op.in_place or (kwargs and ("out" in kwargs or kwargs.get("inplace"))):
        before_write(frame, args, kwargs)
    elif op.name in COPYING_OPS and (result := without_copy(frame, op, function, args, kwargs)) is not None:
        return result
    if op.kind is Kind.IGNORED:
        result = function(*args, **kwargs)
        if op.name == "float" and (args[0].dtype in HALVES or frame.origin_of(args[0])):
            follow(frame, op, [args[0]], result)
        return result
    device = frame.treatment.device
    if frame.is_in_function():
        return call_or_retry_in_fp32(device, op, function, args, kwargs)
    if frame.level is not None:
        return _in_fp32_module(frame, op, function, args, kwargs)
    if not frame.treatment.has_rule:
        return function(*args, **kwargs)
    operands = operands_of(args, kwargs)
    reason = None if op.kind is Kind.VIEW else objection(frame, op, operands, args, kwargs)
    if reason is not None and _is_fsdps_own():
        return function(*args, **kwargs)
    if reason is None:
        result = _attempt(function, args, kwargs)
        # Autocast also reaches the products inside an op such as affine_grid.
        was_lowered = op.kind is Kind.UNLISTED and isinstance(result, Tensor) and result.dtype in HALVES
        reason = op.name if result is _FAILED or was_lowered else None
    if reason is not None:
        if op.in_place and operands and frame.origin_of(operands[0]) is Origin.CONSTANT:
            _widen_in_place(operands[0])
        result = call_in_fp32(device, op, function, args, kwargs)
        frame.reasons[reason] = None
    follow(frame, op, operands, result)
    return result


def _is_fsdps_own() -> bool:
    """Its hooks gather and cast weights inside a module's call."""
    return has_sharded_a_model() and module_of(caller()).startswith("torch.distributed.")


_FAILED = object()


def _attempt(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Which 16-bit kernels exist, and which take mixed dtypes, depends on the device, the release and the shape."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
    return _FAILED  # if the fault is the caller's, fp32 raises it again


def call_or_retry_in_fp32(device: str, op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
    result = _attempt(function, args, kwargs)
    return call_in_fp32(device, op, function, args, kwargs) if result is _FAILED else result


def _widen_in_place(constant: Tensor) -> None:
    """`x.new_zeros(n)` that is about to collect a sum, or values in fp32."""
    if constant.dtype in HALVES and not constant.requires_grad and not under_torch_func():
        constant.data = constant.float()


def _in_fp32_module(frame: Frame, op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
    device = frame.treatment.device
    is_in_own_block = frame.level is Fp32.WHOLE and torch.is_autocast_enabled(device)
    if op.kind is Kind.VIEW or is_in_own_block or _is_fsdps_own():
        return function(*args, **kwargs)
    if op.name == "getitem" and is_frozen_matrix(args[0]) and args[0].dim() > 2 and frame.origin_of(args[0]):
        return function(*args, **kwargs)  # an expert's weight, of which the graph would keep an fp32 copy
    may_scale = frame.level is Fp32.VALUES and op.kind is Kind.PRODUCT
    product = scaled_product(device, op, function, args, kwargs) if may_scale else None
    return call_in_fp32(device, op, function, args, kwargs) if product is None else product
