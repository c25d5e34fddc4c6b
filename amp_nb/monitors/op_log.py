"""A log of ops: their dtypes, what autocast did to them, their FLOPs and their shapes."""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.dispatch import has_autocast_rule
from amp_nb.compat.float8 import stored_dtype
from amp_nb.compat.modes import CAST
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.spec.report import OpRecord, OpTotals
from amp_nb.state.containers import HALVES, dtype_name, tensors_in

# The ops that autocast runs in the widest dtype among their inputs.
PROMOTING = {"cat", "stack", "addcmul", "addcdiv", "atan2", "dot", "vdot", "linalg_cross", "grid_sampler_2d"}
BOOKKEEPING = {
    "detach",
    "lift_fresh",
    "alias",
    "_unsafe_view",
    "_local_scalar_dense",
    "set_",
    "empty",
    "empty_like",
}
# The modules whose frames may stand between a call and the dispatcher.
_PASSING_ON = ("torch._dynamo.eval_frame", "torch._compile", "torch.overrides", "amp_nb.precision.scope")
TENSOR_CORE_MULTIPLE = 8
TENSOR_CORE_LEAST = 32  # a smaller dimension, such as 10 classes or 3 colours, is not worth padding
# The CPU's attention kernel is missing from torch's FLOP table; it does the same work as CUDA's.
_SAME_WORK = {
    "_scaled_dot_product_flash_attention_for_cpu": "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "_scaled_dot_product_flash_attention_backward",
}


def _floats(value: Any) -> list[Tensor]:
    return [each for each in tensors_in(value) if each.is_floating_point() or each.is_complex()]


def _calling_frame() -> FrameType | None:
    """The Python frame whose call reached the dispatcher."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    frame = frame and frame.f_back
    while frame is not None and frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back
    return frame


class Entry(NamedTuple):
    record: OpRecord
    flops: int = 0
    product: tuple[str, str] | None = None  # the device and dtype of a matrix product or convolution
    odd_shape: str | None = None


@dataclass(frozen=True)
class OpSample:
    records: tuple[OpRecord, ...]
    totals: OpTotals
    odd_shapes: tuple[str, ...]  # those that miss Tensor Cores, most work first


def summarise(entries: list[Entry], saved_bytes: int | None) -> OpSample:
    counts = Counter(entry.record for entry in entries)
    odd_shapes: Counter[str] = Counter()
    for entry in entries:
        if entry.odd_shape:
            odd_shapes[entry.odd_shape] += entry.flops
    totals = OpTotals(
        flops=sum(entry.flops for entry in entries),
        flops_16bit=sum(
            entry.flops for entry in entries if entry.product and entry.product[1].endswith("16")
        ),
        casts=sum(entry.record.action == "cast" for entry in entries),
        saved_bytes=saved_bytes,
    )
    records = tuple(replace(record, count=count) for record, count in counts.items())
    return OpSample(records, totals, tuple(shape for shape, _ in odd_shapes.most_common()))


def _flops(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int | None:
    """By torch's own formulas; None for an op that is no matrix product or convolution."""
    name = op.overloadpacket.__name__
    formula = flop_registry.get(
        getattr(torch.ops.aten, _SAME_WORK[name]) if name in _SAME_WORK else op.overloadpacket
    )
    try:
        return None if formula is None else int(formula(*args, **kwargs, out_val=result))
    except (AssertionError, RuntimeError, TypeError, ValueError):  # shapes that the formula does not cover
        return 0


def odd_shape(name: str, inputs: list[Tensor]) -> str | None:
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        sizes = inputs[-1].shape[-2:]
    elif name == "convolution":
        sizes = inputs[1].shape[:2]
    else:
        return None
    misses = any(size > TENSOR_CORE_LEAST and size % TENSOR_CORE_MULTIPLE for size in sizes)
    return f"{name} {sizes[0]}×{sizes[1]}" if misses else None


class OpLog:
    def __init__(self, autocasts: bool, cell_filename: str) -> None:
        self.entries: list[Entry] = []
        self._autocasts, self._filename = autocasts, cell_filename
        self._site: tuple[int, int] | None = None
        self._cast_to: dict[int, torch.dtype] = {}  # the casts made by the current Python call, by tensor id

    def add(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        outputs = _floats(result)
        if not outputs or outputs[0].is_meta:
            return
        name, phase = op.overloadpacket.__name__, "backward" if in_backward() else "forward"
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        inputs, dtype = _floats((args, kwargs)), outputs[0].dtype
        went_in = tuple(dict.fromkeys(dtype_name(stored_dtype(each)) for each in inputs))
        # Autocast's casts happen inside the same Python call as their op, and the user's own do not.
        frame = _calling_frame() if phase == "forward" else None
        site = frame and (id(frame.f_code), frame.f_lasti)
        if site != self._site or site is None:
            self._site, self._cast_to = site, {}
        cast_to = {self._cast_to[id(each)] for each in inputs if id(each) in self._cast_to}
        if op is CAST:
            if inputs and inputs[0].dtype != dtype:
                self._cast_to[id(result)] = dtype
                self.entries.append(Entry(OpRecord("cast", dtype_name(dtype), 1, went_in, "cast", phase)))
            return
        if op.is_view or name in BOOKKEEPING:
            self._cast_to.update({id(outputs[0]): each for each in cast_to})
            return
        flops = _flops(op, args, kwargs, result) if inputs else None
        is_product = flops is not None
        action = self._action(op, name, inputs, outputs[0], cast_to, is_product) if frame else "left alone"
        if action in ("lowered", "kept in fp32") and cast_to:  # a composite op goes on in the same dtype
            self._cast_to[id(outputs[0])] = dtype
        line = self._cell_line(frame) if is_product and THREAD.where != INSIDE else None
        record = OpRecord(name, dtype_name(dtype), 1, went_in, action, phase, line)
        if flops is None:
            self.entries.append(Entry(record))
            return
        operand = inputs[-1] if name in ("addmm", "baddbmm") else inputs[0]
        on_tensor_cores = operand.is_cuda and operand.dtype in HALVES and phase == "forward"
        product = operand.device.type, dtype_name(operand.dtype)
        self.entries.append(
            Entry(record, flops, product, odd_shape(name, inputs) if on_tensor_cores else None)
        )

    def _action(
        self,
        op: Any,
        name: str,
        inputs: list[Tensor],
        output: Tensor,
        cast_to: set[torch.dtype],
        is_product: bool,
    ) -> str:
        went_in = {each.dtype for each in inputs}
        if output.dtype in HALVES:
            return "lowered" if cast_to & set(HALVES) or (is_product and self._autocasts) else "left alone"
        if name in PROMOTING:
            return "promoted" if cast_to or len(went_in) > 1 else "left alone"
        if cast_to or (went_in and went_in <= set(HALVES)):
            return "kept in fp32"
        if went_in & set(HALVES) and not name.endswith("_"):
            return "promoted"
        has_rule = self._autocasts and not name.endswith("_") and has_autocast_rule(op, output.device.type)
        return "kept in fp32" if has_rule and output.dtype is torch.float32 else "left alone"

    def _cell_line(self, frame: FrameType | None) -> int | None:
        while frame is not None and frame.f_code.co_filename != self._filename:
            frame = frame.f_back
        return frame.f_lineno if frame else None
