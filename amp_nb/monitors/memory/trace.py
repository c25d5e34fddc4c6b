"""Follows the tensors that one forward and backward pass allocates. It holds weak references, and no tensor."""

import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from amp_nb.compat.autograd import in_custom_function, is_storing_gradient, may_be_recomputed
from amp_nb.compat.modes import CAST
from amp_nb.compat.stack import frames
from amp_nb.compat.tensors import storage_of
from amp_nb.core.events import Args
from amp_nb.core.logits.deferred import as_computed
from amp_nb.core.naming import running_modules
from amp_nb.monitors.op_log import OpKind
from amp_nb.state.models import named_modules

LARGE = 2**14  # elements; smaller tensors are counted, and not named
MAX_NAMED = 3


@dataclass(eq=False)
class _Family:
    """Large tensors of one size, such as the logits, their fp32 copy and their gradient. The first gives the name."""

    shape: tuple[int, ...]
    module: int | None  # the id of the one that was running
    name: str = ""
    is_weight: bool = False  # a cast of one


class _Allocation(weakref.ref[torch.UntypedStorage]):
    __slots__ = ("family", "key", "last", "size")
    family: _Family | None
    key: int  # the id of the storage
    last: float  # the number of the last allocation that was made while this one lived
    size: int


@dataclass(frozen=True)
class Pass:
    """What a pass held when it held most, or when it failed."""

    trains: bool
    activations: int
    largest: list[dict[str, Any]]  # as the report stores them
    batch: tuple[int, ...]  # the shape of the model's first input
    checkpoints: bool


def _size_key(tensor: Tensor) -> tuple[int, int]:
    """Equal before and after the leading dimensions are flattened, as a Linear layer and a loss do."""
    return tensor.numel(), tensor.shape[-1] if tensor.dim() else 1


class Trace:
    def __init__(self, device: str, batch: tuple[int, ...]) -> None:
        self._is_on_device = f"is_{device}"  # the name of a tensor's property
        self._batch = batch
        self._checkpoints = False
        self._allocations: list[_Allocation] = []
        self._end = 0  # of the pass. What the cell allocates after that is no activation.
        self._live: dict[int, _Allocation] = {}
        self._families: dict[tuple[int, int], _Family] = {}

    def add(self, kind: OpKind, args: Args, result: Any) -> None:
        if kind.allocates:
            for each in result if isinstance(result, list | tuple) else (result,):
                self._allocated(each, kind, args)
        elif is_storing_gradient():  # those are counted with the gradients
            for each in args:
                if isinstance(each, Tensor) and (known := self._live.get(id(storage_of(each)))):
                    known.size = 0
        elif self._families and kind.name in ("view", "_unsafe_view") and not result.is_nested:
            family = self._families.get(_size_key(result))
            if family is not None and len(family.shape) == 2 < result.dim():
                family.shape = tuple(result.shape)

    def _allocated(self, tensor: Any, kind: OpKind | None = None, args: Args = ()) -> None:
        if not isinstance(tensor, Tensor) or not getattr(tensor, self._is_on_device, True):
            return
        storage = storage_of(tensor)
        if storage is None or id(storage) in self._live:
            return
        new = _Allocation(storage, self._freed)
        new.key, new.size, new.last = id(storage), storage.nbytes(), math.inf
        is_large = tensor.numel() >= LARGE and not tensor.is_nested
        new.family = self._family_of(tensor, kind, args) if is_large else None
        self._live[new.key] = new
        self._allocations.append(new)

    def _freed(self, allocation: Any) -> None:
        self._live.pop(allocation.key, None)
        allocation.last = len(self._allocations) - 1

    def _family_of(self, tensor: Tensor, kind: OpKind | None, args: Args) -> _Family:
        key = _size_key(tensor)
        if key not in self._families:
            module = next(map(id, reversed(running_modules())), None)
            is_weight = kind is not None and kind.op is CAST and isinstance(args[0], nn.Parameter)
            self._families[key] = _Family(tuple(tensor.shape), module, "", is_weight)
            self._checkpoints |= torch.utils.checkpoint.__file__ in (x.f_code.co_filename for x in frames())
        self._checkpoints |= may_be_recomputed()
        if kind is not None and kind.name == "_log_softmax":
            # A large loss takes them a few rows at a time.
            whole = max(each for each in self._families if each[1] == key[1]) if in_custom_function() else key
            self._families[whole].name = "logits"
        return self._families[key]

    def end_piece(self, output: Any) -> None:
        """What a model returns is known by its key, such as `logits`."""
        for name, each in output.items() if isinstance(output, Mapping) else [("output", output)]:
            is_plain = isinstance(each, Tensor) and not each.is_nested
            if is_plain and (family := self._families.get(_size_key(each))):
                family.name, family.shape = family.name or str(name), tuple(each.shape)
                self._allocated(as_computed(each))  # its copy in fp32, if any, was made unwatched
        self._end = len(self._allocations)

    def finish(self, models: list[nn.Module], trains: bool, ran_out: bool) -> Pass:
        moment = len(self._allocations) - 1 if ran_out else self._peak()
        held = [each for each in self._allocations[: moment + 1] if each.last >= moment and each.size]
        self._allocations, self._live = [], {}
        return Pass(trains, sum(x.size for x in held), _largest(held, models), self._batch, self._checkpoints)

    def _peak(self) -> int:
        """The number of the allocation after which most was held."""
        changes = [each.size for each in self._allocations] + [0]
        for each in self._allocations:
            if each.last < math.inf:
                changes[int(each.last) + 1] -= each.size
        totals = list(accumulate(changes[: self._end or 1]))
        return totals.index(max(totals))


def _largest(held: list[_Allocation], models: list[nn.Module]) -> list[dict[str, Any]]:
    sizes: dict[_Family, list[int]] = {}
    for each in held:
        if each.family is not None:
            sizes.setdefault(each.family, []).append(each.size)
    families = sorted(sizes, key=lambda family: -sum(sizes[family]))[:MAX_NAMED]
    paths = {
        id(x): path or type(x).__name__ for model in models if families for path, x in named_modules(model)
    }
    return [
        {
            "name": family.name or _name(family, paths),
            "shape": list(family.shape),
            "bytes": max(sizes[family]),
            "count": len(sizes[family]),
            "total": sum(sizes[family]),
        }
        for family in families
    ]


def _name(family: _Family, paths: dict[int, str]) -> str:
    if family.module not in paths:
        return "a tensor outside the model"
    return f"{'a cast weight' if family.is_weight else 'a tensor'} in {paths[family.module]}"
