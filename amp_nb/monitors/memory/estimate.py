"""Estimates a step's memory in any precision, with or without recomputation, from a trace in one of them.

The trace's ops are first given the dtypes and casts that the precision would give them. Then each tensor is
laid on a time line, on which op `i` runs at `i` and its backward at `end - i`.
"""

from dataclasses import dataclass, field

from amp_nb.monitors.memory.resident import FP32, Resident
from amp_nb.monitors.memory.trace import Op, Spans, Use, Value
from amp_nb.spec.policy import Policy

WIDTHS = {"bf16": 2, "fp16": 2, "fp32": 4, "fp64": 8}


@dataclass(frozen=True)
class Step:
    """What was seen of a step."""

    policy: Policy
    ops: list[Op]
    resident: Resident
    model_returned_at: int
    on_host: bool
    gradients_in_forward: bool = False  # zero_grad comes after the forward pass, or keeps the tensors
    gradients_in_backward: bool = False  # they accumulate


@dataclass(frozen=True)
class Estimate:
    weights: int
    gradients: int
    optimizer: int
    activations: int
    peak: int  # less than their sum, where gradients appear as activations are freed


@dataclass(eq=False, slots=True)
class _Tensor:
    count: int
    width: int
    source: Value
    born: int | None  # None for one that was there before the pass
    block_run: int | None = None  # the recomputed stretch that made it
    last_use: int = 0
    last_gradient_use: int | None = None
    first_saver: dict[int | None, int] = field(default_factory=dict)  # by stretch; None is outside any
    outlives_pass: bool = False

    @property
    def size(self) -> int:
        return self.count * self.width


class _Simulation:
    def __init__(self, step: Step, policy: Policy, recompute: bool) -> None:
        self._autocasts, self._compute = policy.autocast, WIDTHS[policy.compute]
        self._stored_width = _weight_width(step, policy)
        self.tensors: list[_Tensor] = []
        self.stretches: list[range] = []  # the moments of each run of ops that is recomputed as one
        self.stretch_inputs: dict[int, _Tensor] = {}
        self.narrow_products: list[
            tuple[int, int, bool]
        ] = []  # moment, largest count, whether in backward too
        self.now = self.model_returned_at = 0
        self._known: dict[Value, _Tensor] = {}
        self._weight_copies: dict[tuple[Value, int | None], _Tensor] = {}
        self._stretch: int | None = None
        block = None
        for index, op in enumerate(step.ops):
            if recompute and op.block != block:
                block, self._stretch = op.block, None if op.block is None else len(self.stretches)
                self.stretches += [] if block is None else [range(self.now + 1, self.now + 1)]
            self._run(op)
            if self._stretch is not None:
                self.stretches[-1] = range(self.stretches[-1].start, self.now + 1)
            if index < step.model_returned_at:
                self.model_returned_at = self.now

    def _tensor(self, value: Value) -> _Tensor:
        if value not in self._known:
            width = self._stored_width if value.is_float and self._stored_width else value.width
            self._known[value] = self._new(value.count, width, value, None)
        return self._known[value]

    def _new(self, count: int, width: int, source: Value, born: int | None) -> _Tensor:
        self.tensors.append(_Tensor(count, width, source, born, self._stretch, self.now))
        return self.tensors[-1]

    def _read(self, tensor: _Tensor, has_backward: bool, is_saved: bool) -> None:
        tensor.last_use = self.now
        if has_backward and tensor.source.needs_gradient:
            tensor.last_gradient_use = self.now
        if is_saved:
            tensor.first_saver.setdefault(self._stretch, self.now)
        stretch = self._stretch
        if stretch is not None and tensor.born is not None and tensor.block_run != stretch:
            self.stretch_inputs[stretch] = max(self.stretch_inputs.get(stretch, tensor), tensor, key=_size)

    def _cast(self, use: Use, width: int, has_backward: bool) -> _Tensor:
        tensor, key = self._tensor(use.value), (use.value, self._stretch)
        if not use.value.is_float or tensor.width == width:
            return tensor
        if key in self._weight_copies:  # autocast's cache
            return self._weight_copies[key]
        self.now += 1
        self._read(tensor, has_backward, False)
        copy = self._new(use.count, width, use.value, self.now)
        if use.value.is_weight:
            self._weight_copies[key] = copy
        return copy

    def _run(self, op: Op) -> None:
        if op.rule in ("downcast", "upcast") and op.inputs:
            target = self._compute if op.rule == "downcast" else max(FP32, self._compute)
            result = self._known[op.outputs[0].value] = self._cast(op.inputs[0], target, op.has_backward)
            result.outlives_pass |= op.outputs[0].value.outlives_pass
            return
        forced = {"product": self._compute, "fp32": FP32}.get(op.rule) if self._autocasts else None
        inputs = [
            self._cast(x, forced, op.has_backward) if forced else self._tensor(x.value) for x in op.inputs
        ]
        self.now += 1
        for tensor, use in zip(inputs, op.inputs, strict=True):
            self._read(tensor, op.has_backward, use.is_saved)
        widths = [each.width for each in inputs if each.source.is_float and each.count > 1]
        deciding = widths[:1] if op.rule == "first input" else widths
        width = forced or (max(deciding) if deciding else self._stored_width)
        if op.rule == "product" and width == 2:
            largest = max(each.count for each in (*op.inputs, *op.outputs))
            self.narrow_products.append((self.now, largest, op.has_backward))
        for use in op.outputs:
            value = use.value
            if value not in self._known:  # otherwise the op works in place
                own_width = width if width and value.is_float else value.width
                self._known[value] = self._new(value.count, own_width, value, self.now)
                self._known[value].outlives_pass = value.outlives_pass
            self._read(self._known[value], False, use.is_saved)


def _size(tensor: _Tensor) -> int:
    return tensor.size


def _weight_width(step: Step, policy: Policy) -> int | None:
    """Bytes for each number of a weight; None for as many as in the trace."""
    if policy.converts_weights:
        return WIDTHS[policy.compute]
    return FP32 if step.policy.converts_weights else None


def _activation_spans(run: _Simulation, end: int) -> list[tuple[int, int, int]]:
    """The size, first moment and last moment of all that the pass makes, except the weights' gradients."""
    spans = [
        (each.size, run.stretches[i].start, end - run.stretches[i].start)
        for i, each in run.stretch_inputs.items()
    ]
    for tensor in run.tensors:
        if tensor.born is None:
            continue
        last = max(tensor.last_use, end - tensor.first_saver.get(None, end))
        spans.append((tensor.size, tensor.born, end if tensor.outlives_pass else last))
        if tensor.outlives_pass:  # the last step's is there until the cell assigns its variable again
            spans.append((tensor.size, 0, run.model_returned_at))
        for stretch, saver in tensor.first_saver.items():
            if stretch is not None:
                spans.append((tensor.size, end - run.stretches[stretch].stop + 1, end - saver))
        if tensor.last_gradient_use is not None:
            spans.append((tensor.size, end - tensor.last_gradient_use, end - tensor.born))
    return spans


def estimate(step: Step, policy: Policy, recompute: bool, scale: float = 1.0) -> Estimate:
    """`scale` multiplies the activations, as a larger or smaller batch would."""
    run = _Simulation(step, policy, recompute)
    end = 2 * run.now + 1
    resident, width = step.resident, _weight_width(step, policy)
    weights = resident.weights.size(width)
    gradients = resident.gradients.size(FP32 if policy.has_master else width)
    activations, total = Spans(), Spans()
    for size, start, last in _activation_spans(run, end):
        activations.hold(size * scale, start, last)
        total.hold(size * scale, start, last)
    if step.on_host:  # a CPU's kernels add up a 16-bit product in an fp32 buffer
        for moment, count, has_backward in run.narrow_products:
            moment = end - moment if has_backward else moment
            total.hold(count * FP32 * scale, moment, moment)
    if step.gradients_in_forward:
        total.hold(gradients, 0, end if step.gradients_in_backward else run.now)
    for each in run.tensors:
        if each.born is None and each.source.is_weight and each.last_gradient_use is not None:
            moment = end - each.last_gradient_use
            total.hold(each.size, moment, moment if step.gradients_in_backward else end)
    optimizer, scratch = _optimizer(step, policy)
    held = scale * sum(each.size for each in run.tensors if each.outlives_pass)
    total.hold(gradients + scratch + held, end + 1, end + 1)
    originals, master = resident.wide_copies(policy, step.on_host)
    weights, optimizer = weights + originals, optimizer + master
    peak = weights + optimizer + total.peak()
    if policy.converts_weights:
        peak = max(peak, _converted_back(resident, run))
    return Estimate(weights, gradients, optimizer, activations.peak(), peak)


def _converted_back(resident: Resident, run: _Simulation) -> int:
    """When the run ends, everything returns to fp32, one weight at a time."""
    largest = max((each.count for each in run.tensors if each.source.is_weight), default=0)
    amounts = resident.weights, resident.gradients, resident.state
    return sum(each.size(FP32) for each in amounts) + largest * FP32


def _optimizer(step: Step, policy: Policy) -> tuple[int, int]:
    """The bytes that the optimizer keeps, and those that it needs besides during its step."""
    resident, width = step.resident, _weight_width(step, policy)
    if not (policy.converts_weights and policy.compute == "fp16"):
        return resident.state.size(width), resident.scratch * (width or FP32)
    # fp16 weights are stepped in fp32, with fp32 state and gradients.
    widened = resident.gradients.floats * FP32 * (0 if policy.has_master else 2)
    return resident.state.size(FP32), resident.scratch * FP32 + widened
