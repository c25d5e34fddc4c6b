"""Finds what a cell changed in a worker, and makes the same changes to the kernel's own objects.

They change in place, so every other reference to a model, an optimizer or a list stays good.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.distributed import is_sharded
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.distributed.serialization import (
    Packer,
    Unpacker,
    attributes,
    can_be_loaded,
    read_tensors,
    take_cures,
    unchanged,
)
from amp_nb.state.saved_state import refill

_MISSING = object()
_HEAP_TYPE = 1 << 9  # a type's flags: written in Python, or at least not built in


@dataclass
class Edit:
    """To one object that the kernel sent, or to the namespace."""

    target: Any
    kind: str  # variables, items, attributes, members, tensor or cures
    new: dict[Any, Any] = field(default_factory=dict)
    removed: list[Any] = field(default_factory=list)


def _variables_of(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in namespace.items() if not name.startswith("__")}


def _has_plain_state(value: object) -> bool:
    """Whether its attributes are all there is to it, so that setting them brings it up to date."""
    if isinstance(value, nn.Module | Optimizer):
        return not isinstance(value, torch.jit.ScriptModule)
    kind: Any = type(value)
    custom = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return (
        kind.__dictoffset__ != 0
        and all(getattr(kind, name, None) is getattr(object, name, None) for name in custom)
        and all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in kind.__mro__[:-1])
        and not isinstance(value, type)
    )


def _contents(value: Any) -> tuple[str, dict[Any, Any]] | None:
    if isinstance(value, dict):
        return "items", dict(value)
    if isinstance(value, list | set | deque):
        return "members", dict(enumerate(value))
    if _has_plain_state(value):
        return "attributes", {**attributes(value), "__class__": type(value)}
    return None


def _bytes_of(tensor: Tensor) -> bytearray:
    buffer = bytearray(tensor.nbytes)
    if buffer:
        torch.frombuffer(buffer, dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return buffer


class Before:
    """The state of all that a worker received, before the cell runs."""

    def __init__(
        self, namespace: dict[str, Any], objects: list[Any], tensors: list[Tensor], path: Path
    ) -> None:
        self._namespace, self._objects, self._path = namespace, objects, path
        self._variables = _variables_of(namespace)
        self._known = {id(each): number for number, each in enumerate(objects)}
        self._saved_as = {id(tensor): (number, tensor.device) for number, tensor in enumerate(tensors)}
        self._contents: list[tuple[Any, tuple[str, dict[Any, Any]]]] = []
        opaque = []
        self._stale: set[int] = set()
        self._lazy = {id(each) for each in objects if nn.parameter.is_lazy(each)}
        for each in objects:
            if contents := _contents(each):
                self._contents.append((each, contents))
            elif not isinstance(each, Tensor | FunctionType | type | ModuleType):
                opaque.append(each)
        # One opaque object may lie inside another, which then has to count as changed too.
        inner = set(map(id, opaque))
        self._updated_in_place = {key: number for key, number in self._known.items() if key not in inner}
        self._opaque = [(each, self._digest(each)) for each in opaque]

    def _digest(self, value: Any) -> bytes | None:
        """For an object such as an array or a random generator, which is replaced whole if it changed."""
        try:
            packer = Packer(self._namespace, self._updated_in_place)
            packer.dump(value)
            digest = hashlib.sha256(packer.stream.getbuffer())
            for tensor in packer.tensors:
                digest.update(_bytes_of(tensor))
            return digest.digest()
        except Exception:
            return None

    def edits(self) -> list[Edit]:
        self._stale = {id(each) for each, digest in self._opaque if self._digest(each) not in (digest, None)}
        edits = [self._compare(None, "variables", self._variables, _variables_of(self._namespace))]
        for target, (kind, before) in self._contents:
            now = (_contents(target) or (kind, before))[1]
            edit = self._compare(target, kind, before, now)
            if edit.new or edit.removed:
                edits.append(Edit(target, kind, now) if kind == "members" else edit)
        sent = [tensor for tensor, _ in read_tensors(self._path, map_location="cpu", mmap=True)]
        for each in self._objects:
            if (
                isinstance(each, Tensor)
                and not nn.parameter.is_lazy(each)
                and self._tensor_changed(each, sent)
            ):
                state = {"data": each.detach(), "requires_grad": each.requires_grad}
                edits.append(Edit(each, "tensor", {**state, "grad": each.grad if each.is_leaf else None}))
        return edits

    def _compare(self, target: Any, kind: str, before: Mapping[Any, Any], now: Mapping[Any, Any]) -> Edit:
        new = {k: v for k, v in now.items() if before.get(k, _MISSING) is not v or id(v) in self._stale}
        return Edit(target, kind, new, [key for key in before if key not in now])

    def _tensor_changed(self, tensor: Tensor, sent: list[Tensor]) -> bool:
        if id(tensor) not in self._saved_as or is_sharded(tensor) or tensor.layout is not torch.strided:
            return isinstance(tensor, nn.Parameter) or id(tensor) in self._lazy
        # By value: writes through .data, and fused kernels, leave no other trace.
        number, device = self._saved_as[id(tensor)]
        old = sent[number]
        if tensor.requires_grad or old.requires_grad:
            return tensor.is_leaf and tensor.grad_fn is None
        if tensor.is_meta:
            return False
        return (tensor.device, tensor.dtype) != (device, old.dtype) or not torch.equal(tensor.cpu(), old)

    def pack(self, edits: list[Edit], extras: Any) -> tuple[Packer, list[str]]:
        """Returns the packer, and the names of what had to stay behind."""
        known = {key: number for key, number in self._known.items() if key not in self._stale}

        def packed(value: Any) -> Packer | None:
            packer = Packer(self._namespace, known)
            try:
                packer.dump(value)
            except Exception:
                return None
            return packer if can_be_loaded(packer, self._namespace, self._objects) else None

        left = []
        if not (packer := packed((edits, extras))):
            left = self._drop_unsendable(edits, packed)
            packer = Packer(self._namespace, known)
            packer.dump((edits, extras))
        packer.dump_cures(each for each in self._objects if id(each) in known)
        return packer, left

    def _drop_unsendable(self, edits: list[Edit], can_send: Callable[[object], object]) -> list[str]:
        names, left = {id(value): name for name, value in self._namespace.items()}, []
        for edit in edits:
            for key, value in list(edit.new.items()):
                if not can_send(value):
                    del edit.new[key]
                    owner = names.get(id(edit.target), f"a {type(edit.target).__name__}")
                    left.append(key if edit.kind == "variables" else f"part of {owner}")
        return list(dict.fromkeys(left))


def load_edits(path: Path, namespace: dict[str, Any], objects: list[Any], gpu: int) -> tuple[list[Edit], Any]:
    with unchanged(namespace):  # nothing may change until all has loaded
        unpacker = Unpacker(path, namespace, objects, gpu)
        edits, extras = unpacker.load()
        return [
            *edits,
            *(Edit(module, "cures", {"cures": cures}) for module, cures in unpacker.load()),
        ], extras


@uninterruptible
def apply(edits: list[Edit], namespace: dict[str, Any]) -> None:
    for edit in edits:
        if edit.kind == "tensor":
            _update_tensor(edit.target, **edit.new)
        elif edit.kind == "cures":
            take_cures(edit.target, **edit.new)
        elif edit.kind == "members":
            refill(edit.target, edit.new.values())
        elif edit.kind == "attributes":
            if "__class__" in edit.new:
                object.__setattr__(edit.target, "__class__", edit.new.pop("__class__"))
            _update_mapping(vars(edit.target), edit)
        else:
            _update_mapping(namespace if edit.kind == "variables" else edit.target, edit)


def _update_mapping(mapping: dict[Any, Any], edit: Edit) -> None:
    for key in edit.removed:
        mapping.pop(key, None)
    for key, value in edit.new.items():
        mapping[key] = value


def _update_tensor(tensor: Tensor, data: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if not tensor.is_leaf:
        return  # a result left over from an earlier cell
    tensor.grad = None
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
        tensor.materialize(data.shape)
    copied = False
    if (tensor.shape, tensor.dtype, tensor.device) == (data.shape, data.dtype, data.device):
        with torch.no_grad(), suppress(RuntimeError):  # an expanded tensor cannot be written to
            tensor.copy_(data)
            copied = True
    if not copied:
        tensor.data = data
    tensor.requires_grad_(requires_grad)
    tensor.grad = grad
