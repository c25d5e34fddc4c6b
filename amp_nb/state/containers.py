"""The one mapper of containers: finds or converts the tensors inside whatever a module takes or returns.

torch's pytree would rebuild every container, and opens no dataclass or key-value cache that is not registered.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass
from functools import cache
from itertools import islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
_ATOMS = (str, bytes, int, float, complex, type(None), type, torch.nn.Module)
_RECORDS = (SimpleNamespace, torch.distributions.Distribution)
_CODE = (*_ATOMS, FunctionType, MethodType, ModuleType)
Members = Callable[[Any], Sequence[tuple[Any, Any]] | None]  # each with its key; None for what is not opened
_MAX_DEPTH = 12
_LONG, _SHORT, _GLANCE = 1000, 256, 32  # members
_SHORT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


class _Attribute(str):
    """The name of one, in an object that may be a mapping too."""


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def short_name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype) or dtype_name(dtype)


def to_fp32(value: Any, passed_in: tuple[Any, ...] = ()) -> Any:
    """`value` with its 16-bit tensors in fp32."""
    return map_tensors(value, lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor, passed_in)


def output_in_fp32(output: Any, passed_in: tuple[Any, ...], widen: Callable[[Tensor], Tensor]) -> Any:
    """A module may write its results into the mapping that it was given, and return that."""
    if isinstance(output, MutableMapping) and any(output is each for each in passed_in):
        for key, member in _members(output):
            if isinstance(member, Tensor) and member.dtype in HALVES:
                output[key] = widen(member)
    return map_tensors(output, lambda tensor: widen(tensor) if tensor.dtype in HALVES else tensor, passed_in)


def map_tensors(value: Any, convert: Callable[[Tensor], Tensor], passed_in: tuple[Any, ...] = ()) -> Any:
    """`value` with each tensor converted. A container is copied only if something in it changes.

    Containers in `passed_in` belong to the caller, who may rely on their identity, and stay as they are.
    """
    done = {id(each): each for each in passed_in if not isinstance(each, Tensor)}
    return _mapped(
        value, lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf, _members, done, False
    )


def copy_of(value: Any, convert: Callable[[Any], Any], members: Members) -> Any:
    """It copies each container that `members` opens, and passes all else through `convert`."""
    return _mapped(value, convert, members, {}, True)


def _mapped(
    item: Any,
    convert: Callable[[Any], Any],
    members: Members,
    done: dict[int, Any],
    copies_all: bool,
    depth: int = 0,
) -> Any:
    if id(item) in done:
        return done[id(item)]
    done[id(item)] = item  # ends a cycle
    inside = None if isinstance(item, Tensor) or depth > _MAX_DEPTH else members(item)
    if inside is None:
        done[id(item)] = convert(item)
        return done[id(item)]
    pairs = ((key, old, _mapped(old, convert, members, done, copies_all, depth + 1)) for key, old in inside)
    if (changes := {key: new for key, old, new in pairs if new is not old}) or copies_all:
        done[id(item)] = _copy_with(item, changes)
    return done[id(item)]


def tensors_in(value: Any, depth: int = 0, members: Members | None = None) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth < _MAX_DEPTH // 2:
        for _, member in (members or _members)(value) or ():
            yield from tensors_in(member, depth + 1, members)


def leading_tensors(value: Any) -> Iterator[Tensor]:
    """Also inside a cache. Only the start of each container is read, so a large argument costs nothing."""
    return tensors_in(value, _MAX_DEPTH // 2 - 4, _first_members)


def without_history(tensor: Tensor) -> Tensor:
    """Holding a tensor that has a history would hold that whole graph."""
    return tensor if tensor.grad_fn is None else tensor.detach().requires_grad_()


def holds_state(value: Any) -> bool:
    """Whether there is an object in it, such as a key-value cache, that a call may update."""
    if isinstance(value, tuple | list | MutableMapping):
        return any(holds_state(member) for _, member in _members(value)[:64])
    return not isinstance(value, (Tensor, *_ATOMS)) and not callable(value) and hasattr(value, "__dict__")


def floats_in(value: Any) -> list[Tensor]:
    return [each for each in tensors_in(value) if is_readable(each)]


def is_readable(tensor: Tensor) -> bool:
    plain = tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested
    return plain and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def short_containers(item: Any) -> list[tuple[Any, Any]] | None:
    """Only Python's own, which runs none of the user's code."""
    return _members(item) if type(item) in (tuple, list, dict) and len(item) <= _SHORT else None


def containers_and_caches(item: Any) -> list[tuple[Any, Any]] | None:
    """A cache is an object that calls update in place, such as a key-value cache."""
    if type(item) in (tuple, list) or (isinstance(item, tuple) and hasattr(item, "_make")):
        return list(enumerate(item))
    if isinstance(item, dict):
        return list(item.items())
    is_object = hasattr(item, "__dict__") and not isinstance(item, _CODE)
    is_cache = is_object and callable(getattr(item, "update", None))
    return [(_Attribute(name), each) for name, each in vars(item).items()] if is_cache else None


def _first_members(item: Any) -> list[tuple[Any, Any]]:
    if not isinstance(item, tuple | list | Mapping):
        item = {} if isinstance(item, _ATOMS) else getattr(item, "__dict__", {})
    return list(enumerate(islice(item.values() if isinstance(item, Mapping) else item, _GLANCE)))


def _members(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, _ATOMS):
        return []
    if isinstance(item, tuple | list | dict) and len(item) > _LONG and _is_plain_data(item):
        return []
    if isinstance(item, tuple | list):
        return list(enumerate(item))
    if isinstance(item, MutableMapping):
        return list(item.items())
    if is_dataclass(item):
        return [(name, getattr(item, name, None)) for name in item.__dataclass_fields__]
    attributes = getattr(item, "__dict__", {}).items()
    if isinstance(item, _RECORDS):
        return list(attributes)
    # Any other object is opened one level: deeper lies state, such as a key-value cache.
    return [(name, member) for name, member in attributes if isinstance(member, Tensor)]


def _is_plain_data(long: Any) -> bool:
    """Such as a vocabulary. It is judged by its two ends, since a walk in each step would take longer than the step."""
    values = long.values() if isinstance(long, dict) else long
    ends = [*islice(values, _GLANCE), *islice(reversed(values), _GLANCE)]
    return next(tensors_in(ends, _MAX_DEPTH // 2 - 3), None) is None


def _copy_with(item: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(item, tuple):
        members = [changes.get(index, member) for index, member in enumerate(item)]
        return item._make(members) if hasattr(item, "_make") else type(item)(members)
    result = copy.copy(item)
    for key, member in changes.items():
        if isinstance(item, list | MutableMapping) and type(key) is not _Attribute:
            result[key] = member
        else:
            object.__setattr__(result, key, member)  # a frozen dataclass too
    return result
