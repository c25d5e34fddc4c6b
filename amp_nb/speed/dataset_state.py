"""Watches what a dataset and its collate function depend on, because each worker has only a copy of it.

A copy is right as long as loading does not change the original and the loop does not either. This finds what
cannot be copied at all, and tells when something has changed.
"""

import dis
import functools
import io
import logging
import operator
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from amp_nb.compat.autograd import version
from amp_nb.state.reachable import attributes_outside_a_dict, is_users
from amp_nb.state.sources import codes_in

MAX_OBJECTS = 2000
MAX_MEMBERS = 64  # of a longer container, only the first few are looked into
MAX_HASHED_BYTES = 2**26
_VALUES = (str, bytes, int, float, complex, type(None), range)
_NOT_STATE = (*_VALUES, ModuleType, logging.Logger, torch.dtype, torch.device)
_CONTAINERS = (list, tuple, set, frozenset, deque)
_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_CONNECTIONS = {("sqlite3", "Connection"), ("socket", "socket"), ("h5py", "File"), ("h5py", "Dataset")}

Contents = tuple[object, ...]
Read = Callable[[bool], Contents]  # given True, it looks at everything, however long that takes


@dataclass(slots=True)
class _Watched:
    name: str
    read: Read
    is_users: bool  # a library's objects keep caches of their own, which it is no harm to lose
    at_a_glance: Contents
    in_full: Contents


def _kind(value: object) -> tuple[str, str]:
    return str(type(value).__module__).partition(".")[0], type(value).__name__


def _same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and issubclass(type(old), _VALUES) and old == new)


def _all_same(old: Contents, new: Contents) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_same, old, new)))


def _obstacle(value: Any, is_the_users: bool) -> str | None:
    if isinstance(value, torch.Tensor):
        if value.device.type not in ("cpu", "meta"):
            return f"is on {value.device.type}, which a worker cannot use"
        return (
            "has weights that may be trained, and a worker would keep the old ones"
            if value.requires_grad
            else None
        )
    is_file = isinstance(value, _FILES) and not value.closed and value not in (sys.__stdout__, sys.__stderr__)
    if is_file or _kind(value) in _CONNECTIONS:
        return "is an open file or connection, whose position the workers would share"
    if is_the_users and not isinstance(value, io.IOBase) and hasattr(type(value), "__next__"):
        return "is an iterator, whose items every worker would repeat"
    return None


def _generator_state(value: Any) -> Callable[[], object] | None:
    """Not for the global generators, which torch seeds afresh in each worker."""
    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return lambda: value.get_state().numpy().tobytes()
    is_global = value is getattr(random.random, "__self__", None) or isinstance(value, random.SystemRandom)
    if isinstance(value, random.Random) and not is_global:
        return lambda: hash(value.getstate()[1])
    if _kind(value) == ("numpy", "Generator"):
        return lambda: str(value.bit_generator.state)
    if _kind(value) == ("numpy", "RandomState") and value is not sys.modules["numpy"].random.mtrand._rand:
        return lambda: (state := value.get_state())[1].tobytes() + bytes(str(state[2:]), "ascii")
    return None


def _checksum(array: Any) -> int:
    """NumPy and pandas keep no count of changes. A large array is judged by evenly spaced rows."""
    if _kind(array)[0] == "pandas":
        rows = array.iloc[:: 1 + array.size // 2**18]
        try:
            array = sys.modules["pandas"].util.hash_pandas_object(rows).to_numpy()
        except TypeError:  # it holds lists
            return hash((rows.shape, *map(id, rows.to_numpy().flat)))
    rows = array[:: 1 + array.nbytes // MAX_HASHED_BYTES] if array.ndim else array
    return zlib.crc32(rows.tobytes())


def _members_of(container: Any) -> Read:
    def read(in_full: bool) -> Contents:
        members = dict.values(container) if isinstance(container, dict) else container
        return (len(container), *(members if in_full else islice(members, MAX_MEMBERS)))

    return read


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...]:
    instructions = (each for part in codes_in(code) for each in dis.get_instructions(part))
    return tuple({each.argval: None for each in instructions if each.opname.endswith("_GLOBAL")})


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """Those that it shares with other code."""
    found = {name: function.__globals__.get(name) for name in _global_names(function.__code__)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            found[name] = None
    return found


def _attributes_of(value: Any) -> dict[str, Any]:
    own = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return {**own, **attributes_outside_a_dict(value)}


def _methods_of(kind: type) -> Iterator[tuple[str, Any]]:
    """Without those that only set an object up, whose variables no longer matter."""
    for name, member in vars(kind).items():
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(function, FunctionType) and name not in ("__init__", "__post_init__", "__repr__"):
            yield f"{kind.__name__}.{name}", function


class DatasetState:
    def __init__(self, dataset: object, collate: object) -> None:
        self.obstacle: str | None = None  # why workers cannot have a copy
        self._watched: list[_Watched] = []
        self._pending: deque[tuple[str, Any, bool]] = deque(
            [("dataset", dataset, True), ("collate_fn", collate, True)]
        )
        seen: dict[int, object] = {}
        while self._pending and len(seen) < MAX_OBJECTS:
            name, value, is_the_users = self._pending.popleft()
            if not issubclass(type(value), _NOT_STATE) and id(value) not in seen:
                seen[id(value)] = value
                if self.obstacle is None and (reason := _obstacle(value, is_the_users)):
                    self.obstacle = f"{name.partition('._parameters')[0].partition('._modules')[0]} {reason}"
                self._visit(name, value, is_the_users)
        self._pending.clear()
        self._of_the_user = [each for each in self._watched if each.is_users]

    def _visit(self, name: str, value: Any, is_the_users: bool) -> None:
        if isinstance(value, torch.Tensor):
            self._watch(name, lambda _: (version(value),), is_the_users)
        elif state := _generator_state(value):
            self._watch(name, lambda _: (state(),), True)
        elif _kind(value) in (("numpy", "ndarray"), ("pandas", "DataFrame"), ("pandas", "Series")):
            self._watch(name, lambda in_full: (_checksum(value),) if in_full else (), False)
        elif isinstance(value, (dict, *_CONTAINERS)):
            self._watch(name, _members_of(value), is_the_users)
            members = dict.values(value) if isinstance(value, dict) else value
            few = islice(members, MAX_MEMBERS if len(value) <= MAX_MEMBERS else 4)
            self._follow(((name, member) for member in few), is_the_users)
        elif isinstance(value, MethodType):
            self._follow([(name, value.__self__), (name, value.__func__)], is_the_users)
        elif isinstance(value, functools.partial):
            self._follow([(name, value.func), (name, value.args), (name, value.keywords)], is_the_users)
        elif isinstance(value, FunctionType):
            self._follow([(name, vars(value).get("__wrapped__"))], is_the_users)
            if is_users(value.__module__):
                self._watch_named("", functools.partial(_variables_of, value), True)
        elif not isinstance(value, type):
            self._watch_named(
                f"{name}.", functools.partial(_attributes_of, value), is_users(type(value).__module__)
            )
            self._follow([(type(value).__name__, type(value))], True)
        elif is_users(value.__module__):
            self._watch_named(f"{name}.", functools.partial(_attributes_of, value), True)
            self._follow([*_methods_of(value), *((base.__name__, base) for base in value.__bases__)], True)

    def _follow(self, members: Iterable[tuple[str, Any]], is_the_users: bool) -> None:
        self._pending += ((name, member, is_the_users) for name, member in members)

    def _watch(self, name: str, read: Read, is_the_users: bool) -> None:
        self._watched.append(_Watched(name, read, is_the_users, read(False), read(True)))

    def _watch_named(self, prefix: str, members: Callable[[], dict[str, Any]], is_the_users: bool) -> None:
        found = members()
        if found or is_the_users:
            # Names and values take turns, so that a change can be traced to its name.
            self._watch(prefix, lambda _: (*(x for pair in members().items() for x in pair),), is_the_users)
        self._follow(((f"{prefix}{name}", member) for name, member in found.items()), is_the_users)

    def changed(self, in_full: bool = False) -> str | None:
        """The name of something that is no longer as it was. Without `in_full`, quick enough for each batch."""
        for each in self._watched if in_full else self._of_the_user:
            old, new = each.in_full if in_full else each.at_a_glance, each.read(in_full)
            if not _all_same(old, new):
                return _name_of_change(each.name, old, new)
        return None

    def was_only_set_up(self) -> bool:
        """Whether every change gave a value to an attribute that had none, as opening a file on first use does."""
        for each in self._of_the_user:
            old, new = each.at_a_glance, each.read(False)
            kept = all(before is None or _same(before, now) for before, now in zip(old, new, strict=False))
            if not _all_same(old, new) and not (each.name.endswith(".") and kept):
                return False
        return True


def _name_of_change(name: str, old: Contents, new: Contents) -> str:
    if name and not name.endswith("."):
        return name
    before = dict(zip(old[::2], old[1::2], strict=True))
    differing = (key for key, now in zip(new[::2], new[1::2], strict=True) if not _same(before.get(key), now))
    return f"{name}{next(differing, '')}".rstrip(".")
