"""A log of ops: their dtypes, what autocast did to them, and their FLOPs.

`OpLog.add` runs for every watched op, so it only notes what it sees. Conclusions are drawn once for each kind of entry.
"""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.dispatch import has_autocast_rule
from amp_nb.compat.float8 import stored_dtype
from amp_nb.compat.modes import CAST
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.spec.report import OpRecord, OpTotals
from amp_nb.state.containers import HALVES, dtype_name

# The ops that autocast runs in the widest dtype among their inputs.
PROMOTING = {"cat", "stack", "addcmul", "addcdiv", "atan2", "dot", "vdot", "linalg_cross", "grid_sampler_2d"}
BOOKKEEPING = {"detach", "lift_fresh", "alias", "_unsafe_view", "set_", "empty", "empty_like"}
# Where the left matrix is among the arguments.
_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
# The modules whose frames may stand between a call and the dispatcher.
_PASSING_ON = ("torch._dynamo.eval_frame", "torch._compile", "torch.overrides", "amp_nb.precision.scope")


@dataclass(frozen=True, eq=False)
class _Kind:
    """What is known of an op before it runs."""

    op: Any
    name: str
    computes: bool  # False for views and other bookkeeping
    formula: Any  # torch's, for the FLOPs of a matrix product, a convolution or attention


@cache
def _kind_of(op: Any) -> _Kind:
    name, counted_as = op.overloadpacket.__name__, op.overloadpacket
    if (
        "_for_cpu" in name
    ):  # the CPU's attention is missing from torch's table, and does the same work as CUDA's
        counted_as = getattr(torch.ops.aten, name.replace("_for_cpu", ""), None)
    return _Kind(op, name, not op.is_view and name not in BOOKKEEPING, flop_registry.get(counted_as))


class _Entry(NamedTuple):
    kind: _Kind
    inputs: tuple[torch.dtype, ...]
    output: torch.dtype
    in_backward: bool
    device: torch.device
    cast_to: torch.dtype | None = None  # what autocast had just cast its operands to
    flops: int | None = None  # None unless it is a product
    line: int | None = None


def _floats(values: Any) -> list[Tensor]:
    """An op's arguments and results are nested one level at most."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype.is_floating_point or value.dtype.is_complex:
                found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += _floats(value)
    return found


def _flops(kind: _Kind, args: Args, kwargs: Kwargs, result: Any) -> int:
    try:
        if kind.name in _MATRIX_PRODUCTS:  # torch's formula takes longer than a small product does
            return 2 * result.numel() * args[_MATRIX_PRODUCTS[kind.name]].shape[-1]
        return int(kind.formula(*args, **kwargs, out_val=result))
    except (AssertionError, RuntimeError, TypeError, ValueError):  # shapes that the formula does not cover
        return 0


def _calling_frame() -> FrameType | None:
    """The Python frame whose call reached the dispatcher."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    frame = frame and frame.f_back
    while frame is not None and frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back
    return frame


class OpLog:
    def __init__(self, autocasts: bool, cell_filename: str, observed: set[tuple[str, str]]) -> None:
        """The device and dtype of each product are added to `observed`."""
        self.saved_bytes: int | None = None
        self._entries: list[_Entry] = []
        self._autocasts, self._filename, self._observed = autocasts, cell_filename, observed
        # Autocast's casts happen inside the same Python call as their op, and the user's own do not.
        self._call: tuple[int, int] | None = None
        self._cast_in_call: dict[int, torch.dtype] = {}  # by the id of the tensor

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries, self.saved_bytes = [], None

    def sample(self, start: int) -> "OpSample | None":
        entries = self._entries[start:]
        return OpSample(entries, self._autocasts, self.saved_bytes) if entries else None

    def add(self, op: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        kind = _kind_of(op)
        if not kind.computes:
            if self._cast_in_call and args and id(args[0]) in self._cast_in_call:
                self._cast_in_call[id(result)] = self._cast_in_call[id(args[0])]
            return
        outputs = _floats((result,))
        if not outputs or outputs[0].is_meta:
            return
        inputs, output, backward = _floats(args), outputs[0], in_backward()
        if op is CAST and (not inputs or inputs[0].dtype is output.dtype):
            return
        cast_to = None if backward else self._follow_casts(op, inputs, output)
        flops = line = None
        if kind.formula is not None and inputs:
            flops = _flops(kind, args, kwargs, result)
            line = None if backward or THREAD.where == INSIDE else self._cell_line()
            self._observed.add((output.device.type, dtype_name(inputs[0].dtype)))
        went_in = tuple(map(stored_dtype, inputs))
        self._entries.append(
            _Entry(kind, went_in, output.dtype, backward, output.device, cast_to, flops, line)
        )

    def _follow_casts(self, op: Any, inputs: list[Tensor], output: Tensor) -> torch.dtype | None:
        """The dtype to which the current Python call has cast one of these inputs."""
        casts = self._cast_in_call
        if op is not CAST and not casts:
            return None
        frame = _calling_frame()
        if (call := frame and (id(frame.f_code), frame.f_lasti)) != self._call:
            self._call = call
            casts.clear()
        cast_to = next((casts[id(each)] for each in inputs if id(each) in casts), None)
        if op is CAST or cast_to is not None:  # a composite op goes on in the same dtype
            casts[id(output)] = output.dtype
        return cast_to

    def _cell_line(self) -> int | None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_filename != self._filename:
            frame = frame.f_back
        return frame.f_lineno if frame else None


@dataclass
class OpSample:
    """The ops of one step. Most samples are replaced before anyone reads them."""

    entries: list[_Entry]
    autocasts: bool
    saved_bytes: int | None

    @cached_property
    def fields(self) -> dict[str, Any]:
        counts: Counter[OpRecord] = Counter()
        flops = flops_16bit = 0
        for entry, count in Counter(self.entries).items():
            counts[self._record(entry)] += count
            if entry.flops:
                flops += count * entry.flops
                flops_16bit += count * entry.flops * (entry.inputs[0] in HALVES)
        casts = sum(count for record, count in counts.items() if record.action == "cast")
        return {
            "ops": tuple(replace(record, count=count) for record, count in counts.items()),
            "op_totals": OpTotals(flops, flops_16bit, casts, self.saved_bytes),
        }

    def _record(self, entry: _Entry) -> OpRecord:
        name, action = ("cast", "cast") if entry.kind.op is CAST else (entry.kind.name, self._action(entry))
        inputs = tuple(dict.fromkeys(map(dtype_name, entry.inputs)))
        phase = "backward" if entry.in_backward else "forward"
        return OpRecord(name, dtype_name(entry.output), 1, inputs, action, phase, entry.line)

    def _action(self, entry: _Entry) -> str:
        """What autocast did to the op."""
        name, went_in, halves = entry.kind.name, set(entry.inputs), set(HALVES)
        if entry.in_backward:
            return "left alone"
        if entry.output in halves:
            is_lowered = entry.cast_to in halves or (entry.flops is not None and self.autocasts)
            return "lowered" if is_lowered else "left alone"
        if name in PROMOTING:
            return "promoted" if entry.cast_to or len(went_in) > 1 else "left alone"
        if entry.cast_to or (went_in and went_in <= halves):
            return "kept in fp32"
        if name.endswith("_"):
            return "left alone"
        if went_in & halves:
            return "promoted"
        has_rule = self.autocasts and has_autocast_rule(entry.kind.op, entry.device.type)
        return "kept in fp32" if has_rule and entry.output is torch.float32 else "left alone"
