"""A record of one forward and backward pass: the tensors that it made, and the ops between them.

It holds sizes and weak references, and no tensor.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from amp_nb.compat.dispatch import has_autocast_rule
from amp_nb.compat.modes import CAST
from amp_nb.compat.saved_for_backward import is_storing_gradient, signature_of
from amp_nb.core.events import Args, Kwargs
from amp_nb.state.containers import tensors_in

# What decides the dtype of an op's result.
Rule = Literal["product", "fp32", "downcast", "upcast", "first input", "widest input"]
# Each operand is needed only for the gradient of the other.
_BILINEAR = {"mm", "bmm", "addmm", "baddbmm", "mul", "div"}
# Kernels below a function that autocast runs in fp32, or that has a rule only to match its inputs' dtypes.
_FP32_KERNELS = {"_softmax", "_log_softmax", "native_group_norm"}
_PROMOTING = {"cat", "stack", "index_copy", "index_put", "addcmul", "addcdiv", "scatter_add"}


@dataclass(eq=False, slots=True)
class Value:
    """One storage, which a tensor and its views share."""

    count: int  # of elements
    width: int  # bytes in each
    is_float: bool
    is_external: bool = False  # it was there before the pass
    is_weight: bool = False
    needs_gradient: bool = False
    outlives_pass: bool = False  # the cell still held it afterwards


@dataclass(slots=True)
class Use:
    value: Value
    count: int  # of the elements that the op reads
    is_saved: bool = False


@dataclass(slots=True)
class Op:
    name: str
    rule: Rule
    inputs: list[Use]
    outputs: list[Use]
    block: int | None  # the one whose weights were read last
    has_backward: bool


@dataclass(eq=False, slots=True)
class _Allocation:
    value: Value
    start: int
    end: int | None = None
    is_gradient: bool = False
    ref: "weakref.ref[torch.UntypedStorage] | None" = None


@dataclass
class Spans:
    """Amounts of memory, each held from one moment up to and including another."""

    changes: dict[int, float] = field(default_factory=dict)

    def hold(self, size: float, start: int, end: int) -> None:
        changes = self.changes
        changes[start] = changes.get(start, 0) + size
        changes[end + 1] = changes.get(end + 1, 0) - size

    def peak(self) -> int:
        return round(max(accumulate(self.changes[each] for each in sorted(self.changes)), default=0))


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    if tensor.layout is not torch.strided or hasattr(tensor, "__tensor_flatten__"):
        return None
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # a wrapper with no memory of its own
        return None


class Trace:
    def __init__(self, device: str, autocasts: bool, blocks: Mapping[int, int]) -> None:
        self._device, self._autocasts = device, autocasts
        self.ops: list[Op] = []  # of the forward pass
        self._blocks = blocks  # the block that each weight is in, by the weight's id
        self.weights_read: set[int] = set()
        self.model_returned_at = 0
        self.builds_graph = self.saw_backward = False
        self._block: int | None = None
        self._clock = 0
        self._live: dict[int, _Allocation] = {}  # by the id of the storage
        self._allocations: list[_Allocation] = []

    def add_forward(self, op: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        self._clock += 1
        signature = signature_of(op)
        named = [
            (name, tensor)
            for name, argument in (*zip(signature.arguments, args, strict=False), *kwargs.items())
            for tensor in _tensors(argument)
        ]
        uses = [(name, use) for name, tensor in named if (use := self._read(tensor))]
        self.builds_graph |= torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in named)
        if op.is_view:
            return
        outputs = [use for tensor in _tensors(result) if (use := self._use(tensor, is_external=False))]
        if not outputs:
            return
        name = op.overloadpacket.__name__
        wanted = {argument for argument, tensor in named if tensor.requires_grad}
        has_backward = bool(wanted) and signature.has_derivative and torch.is_grad_enabled()
        if has_backward:
            is_bilinear = name.rstrip("_") in _BILINEAR
            for argument, use in uses:
                others_want = wanted & signature.saved_arguments - {argument}
                use.is_saved = argument in signature.saved_arguments and (
                    bool(others_want) or not is_bilinear
                )
            for index, use in enumerate(outputs):
                use.is_saved = index in signature.saved_results
        inputs = [use for _, use in uses]
        self.ops.append(Op(name, self._rule(op, inputs, outputs), inputs, outputs, self._block, has_backward))

    def add_backward(self, args: Args, kwargs: Kwargs, result: Any) -> None:
        self._clock += 1
        self.saw_backward = True
        for is_external, value in (True, (args, kwargs)), (False, result):
            for tensor in tensors_in(value):
                if self._use(tensor, is_external) and is_storing_gradient():
                    self._live[id(storage_of(tensor))].is_gradient = True

    def add_output(self, output: Any, in_fp32: bool) -> None:
        """A model has returned. In 16 bits, its output would be cast back to fp32 here."""
        self._block = None
        for tensor in tensors_in(output) if in_fp32 else ():
            use = self._read(tensor)
            if use and use.value.is_float and not use.value.is_external:
                widened = Value(use.value.count, use.value.width, True)
                self._live[id(storage_of(tensor))].value = widened
                self.ops.append(
                    Op("output", "upcast", [use], [Use(widened, use.count)], None, tensor.requires_grad)
                )
        self.model_returned_at = len(self.ops)

    def add_failed(self, size: int) -> None:
        """The allocation that did not fit, as if it had."""
        width = 2 if self._autocasts else 4
        wanted = Use(Value(size // width, width, True, needs_gradient=True), size // width, is_saved=True)
        inputs = [Use(each.value, each.count) for each in self.ops[-1].outputs] if self.ops else []
        self.ops.append(Op("failed", "product", inputs, [wanted], self._block, self.builds_graph))

    def finish(self, gradients: Iterable[Tensor], is_complete: bool) -> int:
        """Returns the most that the pass's own tensors took at once, without the weights' gradients."""
        for gradient in gradients:
            if allocation := self._live.get(id(storage_of(gradient))):
                allocation.is_gradient = True
        spans = Spans()
        for each in self._allocations:
            each.ref = None
            each.value.outlives_pass = is_complete and each.end is None
            if not each.is_gradient and not each.value.is_external:
                spans.hold(each.value.count * each.value.width, each.start, each.end or self._clock)
        self._live.clear()
        self._allocations.clear()
        self._keep_plain_attention_wide()
        return spans.peak()

    def _keep_plain_attention_wide(self) -> None:
        """Without a fused kernel, attention runs the products on both sides of its softmax in fp32."""
        marks = [op for op in self.ops if op.name in ("bmm", "_safe_softmax")]
        for index, op in enumerate(marks):
            if op.name == "_safe_softmax":
                for neighbour in marks[max(index - 1, 0) : index + 2]:
                    neighbour.rule = "fp32"

    def _read(self, tensor: Tensor) -> Use | None:
        use = self._use(tensor, is_external=True)
        if isinstance(tensor, nn.Parameter):
            self.weights_read.add(id(tensor))
            self._block = self._blocks.get(id(tensor))
            if use:
                use.value.is_weight = True
        if use and tensor.requires_grad:
            use.value.needs_gradient = True
        return use

    def _use(self, tensor: Tensor, is_external: bool) -> Use | None:
        storage = storage_of(tensor) if tensor.device.type == self._device else None
        if storage is None:
            return None
        key = id(storage)
        if key not in self._live:
            width = tensor.element_size()
            value = Value(storage.nbytes() // width, width, tensor.is_floating_point(), is_external)
            allocation = self._live[key] = _Allocation(value, self._clock)
            allocation.ref = weakref.ref(storage, lambda _: self._freed(key))
            self._allocations.append(allocation)
        return Use(self._live[key].value, tensor.numel())

    def _freed(self, key: int) -> None:
        if allocation := self._live.pop(key, None):
            allocation.end = self._clock

    def _rule(self, op: Any, inputs: list[Use], outputs: list[Use]) -> Rule:
        name, width = op.overloadpacket.__name__, outputs[0].value.width
        between_floats = bool(inputs) and inputs[0].value.is_float and outputs[0].value.is_float
        if op is CAST and between_floats and width != inputs[0].value.width:
            return "downcast" if width == 2 else "upcast"
        if op.overloadpacket in flop_registry or "attention" in name or "rnn" in name:
            return "fp32" if self._autocasts and width > 2 else "product"
        if name in _FP32_KERNELS and self._device != "cpu":
            return "fp32"
        if name not in _PROMOTING and has_autocast_rule(op, self._device):
            return "fp32"
        return "first input" if "norm" in name else "widest input"


def _tensors(value: Any) -> Iterator[Tensor]:
    for each in value if isinstance(value, list | tuple) else (value,):
        if isinstance(each, Tensor):
            yield each
