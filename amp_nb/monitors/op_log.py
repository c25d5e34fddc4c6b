"""Counts ops by their dtypes, their FLOPs and what autocast did to them.

`OpLog.add` runs for every watched op, so it only notes what it sees. Conclusions are drawn once for each kind of entry.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.dispatch import allocates, has_autocast_rule
from amp_nb.compat.modes import CAST
from amp_nb.compat.stack import PACKAGE, callers_of_op, frames
from amp_nb.compat.tensors import stored_dtype, tensors_among
from amp_nb.core.events import Args, Kwargs
from amp_nb.monitors.device_waits import Wait
from amp_nb.spec.report import OpRecord, OpTotals
from amp_nb.state.containers import HALVES, dtype_name

# The ops that autocast runs in the widest dtype among their inputs.
PROMOTING = {"cat", "stack", "addcmul", "addcdiv", "atan2", "dot", "vdot", "linalg_cross", "grid_sampler_2d"}
BOOKKEEPING = {"detach", "lift_fresh", "alias", "_unsafe_view", "set_", "empty", "empty_like"}
_LEFT_MATRIX = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # its place among the arguments
_PASSING_ON = ("__torch_function__", "handle_torch_function")


@dataclass(frozen=True, eq=False, slots=True)
class OpKind:
    """What is known of an op before it runs."""

    op: Any
    name: str
    computes: bool  # False for views and other bookkeeping
    allocates: bool
    formula: Any  # torch's, for the FLOPs of a matrix product, a convolution or attention


_KINDS: dict[int, OpKind] = {}  # by id, since an op's hash is slow


def kind_of(op: Any) -> OpKind:
    if id(op) not in _KINDS:
        name = op.overloadpacket.__name__
        # The CPU's attention is missing from torch's table, and does the same work as CUDA's.
        counted_as = getattr(torch.ops.aten, name.replace("_for_cpu", ""), op.overloadpacket)
        computes = not op.is_view and name not in BOOKKEEPING
        formula = _LIBRARY_FORMULAS.get(name) or flop_registry.get(counted_as)
        _KINDS[id(op)] = OpKind(op, name, computes, allocates(op), formula)
    return _KINDS[id(op)]


def _grouped_flops(rows: Tensor, matrices: Tensor, *_: Any, out_val: Any, **__: Any) -> int:
    """A mixture of experts: each row meets one of the matrices. A library's backward op makes two such products."""
    return 2 * rows.numel() * matrices.shape[-1] * len(_floats((out_val,)))


def _quantized_flops(rows: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    return 2 * out_val.numel() * rows.shape[-1]


_LIBRARY_FORMULAS = {
    **dict.fromkeys(("_grouped_mm", "grouped_mm_fallback", "grouped_mm_fallback_backward"), _grouped_flops),
    **dict.fromkeys(("gemm_4bit", "gemv_4bit"), _quantized_flops),
}


class _Entry(NamedTuple):
    kind: OpKind
    inputs: tuple[torch.dtype, ...]
    output: torch.dtype
    in_backward: bool
    device: torch.device
    cast_to: torch.dtype | None  # what autocast had just cast its operands to
    flops: int | None  # None unless it is a product
    line: int | None


def _floats(values: Any) -> list[Tensor]:
    return [each for each in tensors_among(values) if each.dtype.is_floating_point or each.dtype.is_complex]


def _flops(kind: OpKind, args: Args, kwargs: Kwargs, result: Any) -> int:
    try:
        if kind.name in _LEFT_MATRIX:  # torch's formula takes longer than a small product does
            return 2 * result.numel() * args[_LEFT_MATRIX[kind.name]].shape[-1]
        return int(kind.formula(*args, **kwargs, out_val=result))
    except (AssertionError, RuntimeError, TypeError, ValueError):  # shapes that the formula does not cover
        return 0


def _python_call() -> tuple[int, int] | None:
    """Identifies the call in Python code that reached the dispatcher."""
    for frame in callers_of_op():
        if frame.f_code.co_name not in _PASSING_ON and not frame.f_code.co_filename.startswith(PACKAGE):
            return id(frame.f_code), frame.f_lasti
    return None


def _line_in(filename: str) -> int | None:
    return next((each.f_lineno for each in frames() if each.f_code.co_filename == filename), None)


class OpLog:
    """It holds no tensor, so it may outlive its run."""

    def __init__(self, cell_filename: str | None = None) -> None:
        """With a file name, each product is noted with its line in that file."""
        self.entries: Counter[_Entry] = Counter()
        self.waits: Counter[Wait] = Counter()
        self.computed: set[tuple[str, str]] = set()  # the device and dtype of each product
        self.calls = 0  # views included
        self.saved_bytes: int | None = None
        self._filename = cell_filename
        # Autocast's casts happen inside the same Python call as their op, and the user's own do not.
        self._call: tuple[int, int] | None = None
        self._cast_in_call: dict[int, torch.dtype] = {}  # by the id of the tensor

    def add(self, kind: OpKind, args: Args, kwargs: Kwargs, result: Any) -> None:
        self.calls += 1
        if not kind.computes:
            if self._cast_in_call and args and id(args[0]) in self._cast_in_call:
                self._cast_in_call[id(result)] = self._cast_in_call[id(args[0])]
            return
        outputs = _floats((result,))
        if not outputs or outputs[0].is_meta:
            return
        inputs, output, backward, is_cast = _floats(args), outputs[0], in_backward(), kind.op is CAST
        if is_cast and (not inputs or inputs[0].dtype is output.dtype):
            return
        cast_to = flops = line = None
        if not backward and (is_cast or self._cast_in_call):
            cast_to = self._follow_casts(is_cast, inputs, output)
        if kind.formula is not None and inputs:
            flops = _flops(kind, args, kwargs, result)
            line = _line_in(self._filename) if self._filename and not backward else None
            self.computed.add((output.device.type, dtype_name(inputs[0].dtype)))
        went_in = tuple(map(stored_dtype, inputs))
        self.entries[_Entry(kind, went_in, output.dtype, backward, output.device, cast_to, flops, line)] += 1

    def _follow_casts(self, is_cast: bool, inputs: list[Tensor], output: Tensor) -> torch.dtype | None:
        """The dtype to which the current Python call has cast one of these inputs."""
        casts = self._cast_in_call
        if (call := _python_call()) != self._call:
            self._call = call
            casts.clear()
        cast_to = next(filter(None, map(casts.get, map(id, inputs))), None)
        if is_cast or cast_to is not None:  # a composite op goes on in the same dtype
            casts[id(output)] = output.dtype
        return cast_to


def report_fields(logs: list[OpLog], autocasts: bool) -> dict[str, Any]:
    counts: Counter[OpRecord] = Counter()
    flops = flops_16bit = 0
    for entry, count in sum((log.entries for log in logs), Counter[_Entry]()).items():
        counts[_record(entry, autocasts)] += count
        if entry.flops:
            flops += count * entry.flops
            flops_16bit += count * entry.flops * (entry.inputs[0] in HALVES)
    casts = sum(count for record, count in counts.items() if record.action == "cast")
    saved = max((log.saved_bytes for log in logs if log.saved_bytes is not None), default=None)
    ops = tuple(replace(record, count=count) for record, count in counts.items())
    return {"ops": ops, "op_totals": OpTotals(flops, flops_16bit, casts, saved)} if ops else {}


def _record(entry: _Entry, autocasts: bool) -> OpRecord:
    name, action = ("cast", "cast") if entry.kind.op is CAST else (entry.kind.name, _action(entry, autocasts))
    inputs = tuple(dict.fromkeys(map(dtype_name, entry.inputs)))
    phase = "backward" if entry.in_backward else "forward"
    return OpRecord(name, dtype_name(entry.output), 1, inputs, action, phase, entry.line)


def _action(entry: _Entry, autocasts: bool) -> str:
    """What autocast did to the op."""
    name, went_in, halves = entry.kind.name, set(entry.inputs), set(HALVES)
    if entry.in_backward:
        return "left alone"
    if entry.output in halves:
        is_lowered = entry.cast_to in halves or (entry.flops is not None and autocasts)
        return "lowered" if is_lowered else "left alone"
    if name in PROMOTING:
        return "promoted" if entry.cast_to or len(went_in) > 1 else "left alone"
    if entry.cast_to or (went_in and went_in <= halves):
        return "kept in fp32"
    if name.endswith("_"):
        return "left alone"
    if went_in & halves:
        return "promoted"
    has_rule = autocasts and has_autocast_rule(entry.kind.op, entry.device.type)
    return "kept in fp32" if has_rule and entry.output is torch.float32 else "left alone"
