"""Dispatch modes that note what a call writes into tensors, or undo what a replay writes."""

import math
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.features import Feature, private
from amp_nb.compat.modes import CAST, OpWatcher
from amp_nb.compat.tensors import tensors_among

PRIVATE_NAMES = {
    Feature.DIAGNOSIS: (
        "torch.autograd._unsafe_preserve_version_counter",
        "torch.utils._python_dispatch._disable_current_modes",
        "torch.ops.aten.add_.Tensor._schema",
    ),
    Feature.RECOMPUTE: ("torch.ops.aten.add_.Tensor._schema",),
}
MAX_COPIED_BYTES = 64 << 20
_keeping_version = private("torch.autograd._unsafe_preserve_version_counter")
without_dispatch_modes: "type[AbstractContextManager[object]]" = private(
    "torch.utils._python_dispatch._disable_current_modes"
)
# CUDA's kernels end the process at a probability that is not finite, or at an index that was made from such a value.
_TAKE_PROBABILITIES = ("multinomial", "bernoulli", "binary_cross_entropy", "poisson")


class Refused(Exception):
    """The op has not run. The message says what the model does."""


@cache
def _written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(op._schema.arguments)
    return tuple(
        (index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write
    )


def _targets_of(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    values = (
        args[index] if index < len(args) else kwargs.get(name) for index, name in _written_arguments(op)
    )
    return tensors_among(values)


@cache
def _facts_of(op: Any) -> tuple[bool, bool, bool]:
    """Whether it writes, whether its results are new, and whether its input needs a look."""
    schema = op._schema
    if op.namespace in ("c10d", "_c10d_functional"):
        raise Refused("it exchanges tensors with other processes")
    is_new = not any(each.alias_info for each in schema.returns) and "unsafe_" not in schema.name
    return (
        bool(_written_arguments(op)),
        is_new,
        op is CAST or op.overloadpacket.__name__ in _TAKE_PROBABILITIES,
    )


def _has_nan_or_plus_infinity(tensor: Tensor) -> bool:
    """Minus infinity may pass: T5 casts log(0) to an index, and then discards it."""
    return not tensor.nan_to_num(math.nan, math.inf, 0).isfinite().all()


def memory_of(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):  # sparse, lazy, or a wrapper around other tensors
        return id(tensor)


class WriteLog(OpWatcher):
    """Inside `with`, it notes the memory that ops write to."""

    def __init__(self) -> None:
        self.memory = memory = set[int]()
        super().__init__(
            lambda op, args, kwargs, _: memory.update(map(memory_of, _targets_of(op, args, kwargs)))
        )

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()


class WriteGuard(OpWatcher):
    def __init__(self, undo: ExitStack) -> None:
        """`undo` puts the values back as it closes, and their version counters too."""
        super().__init__(lambda *_: None)
        self.written: dict[int, Tensor] = {}
        self._undo, self._room = undo, MAX_COPIED_BYTES
        self._made: set[int] = set()  # the memory of the replay's own tensors

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "overloadpacket"):
            return super().__torch_dispatch__(op, types, args, kwargs)
        kwargs = kwargs or {}
        writes, is_new, needs_look = _facts_of(op)
        for tensor in _targets_of(op, args, kwargs) if writes else ():
            if memory_of(tensor) not in self._made:
                self._before_write(op, tensor)
        if needs_look and args[0].is_cuda and args[0].is_floating_point():
            makes_indices = kwargs.get("dtype") in (torch.int64, torch.int32)
            if (op is not CAST or makes_indices) and _has_nan_or_plus_infinity(args[0]):
                raise FloatingPointError(f"{op.overloadpacket.__name__} was given values that are not finite")
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if is_new:
            self._made.update(map(memory_of, tensors_among((result,))))
        return result

    def _before_write(self, op: Any, tensor: Tensor) -> None:
        if torch.Tag.inplace_view in op.tags:
            raise Refused("it reshapes a tensor in place")
        self.keep(tensor)

    def keep(self, tensor: Tensor) -> None:
        if id(tensor) in self.written:
            return
        if tensor.device.type != "xla" and (room := self._room - tensor.numel() * tensor.element_size()) < 0:
            raise Refused("it changes large tensors in place")
        self._room = self._room if tensor.device.type == "xla" else room
        self.written[id(tensor)] = tensor
        if not tensor.is_inference():
            self._undo.enter_context(_keeping_version(tensor))
        self._undo.callback(_put_back, tensor, tensor.detach().clone())


def _put_back(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)
