"""Finds the objects that a piece of code can reach, and so may change."""

import argparse
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from amp_nb.state.sources import codes_in, is_users_file

ATOMS = (str, bytes, int, float, complex, type(None), range, ModuleType, torch.dtype, torch.device)
# Past this many objects, containers longer than SHORT are no longer opened. They are data sets.
MAX_OBJECTS, SHORT = 500_000, 1000
_STATEFUL = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
    DataLoader,
    Dataset,
    Sampler,
    SimpleNamespace,
    argparse.Namespace,
)
# Their objects keep a training loop's progress in plain attributes.
_FRAMEWORKS = (
    "ignite",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "accelerate",
    "timm",
    "torch_ema",
)


def is_users(module_name: str | None) -> bool:
    """Whether code comes from the notebook or the user's own files, rather than from a library."""
    if module_name in sys.builtin_module_names or (module_name or "").startswith("amp_nb"):
        return False
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return module_name == "__main__" or file is None or is_users_file(file)


def is_restorable(value: Any) -> bool:
    """Whether putting its attributes back is safe. It would break a widget, a file or a figure."""
    kind = type(value)
    if not hasattr(value, "__dict__") or issubclass(kind, (type, FunctionType, torch.Tensor, random.Random)):
        return False
    package = str(kind.__module__).partition(".")[0]
    trainer = str(kind.__module__).startswith("transformers.trainer")
    return issubclass(kind, _STATEFUL) or package in _FRAMEWORKS or trainer or is_users(kind.__module__)


def is_atom(value: object) -> bool:
    # type() rather than isinstance, which would wake a lazy proxy.
    return issubclass(type(value), ATOMS)


def walk(
    roots: Iterable[tuple[str, Any]],
    members: Callable[[str, Any], Iterable[tuple[str, Any]]],
    seen: dict[int, Any],
) -> Iterator[tuple[str, Any]]:
    """Each object that is not yet in `seen`, nearest first, with the variable through which it was reached."""
    pending = deque(roots)
    while pending:
        name, value = pending.popleft()
        if not is_atom(value) and id(value) not in seen:
            seen[id(value)] = value
            yield name, value
            pending += members(name, value)


def held_by_builtin(value: object) -> Collection[Any]:
    """What one of Python's own containers or callables holds. For any other object, nothing."""
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, CellType):
        with suppress(ValueError):  # not assigned yet
            return (value.cell_contents,)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return value.fget, value.fset
    return ()


class Reach:
    """The objects that some code can reach through its variables, and the code of the user's that it can call."""

    def __init__(self, known: "Reach | None" = None) -> None:
        self.names: set[str] = set()  # every global and attribute that the user's code mentions
        self.texts: set[str] = set()  # the strings and paths in that code and in its variables
        self.namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}  # with the names used in each
        self.unopened: set[str] = set()  # the variables that lead to a container too long to look into
        self._seen: dict[int, Any] = dict(known._seen) if known else {}
        self._opened = 0

    def knows(self, value: object) -> bool:
        return id(value) in self._seen

    def globals_of(self, code: CodeType, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
        codes = list(codes_in(code))
        names = {name for each in codes for name in each.co_names}
        found = [(name, namespace[name]) for name in sorted(names) if name in namespace]
        self.names |= names
        self._note_texts(constant for each in codes for constant in each.co_consts)
        self._note_texts(value for _, value in found)
        self._seen[id(namespace)] = namespace
        self.namespaces.setdefault(id(namespace), (namespace, set()))[1].update(names)
        return found

    def walk(self, roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        return walk(roots, self._members, self._seen)

    def _note_texts(self, values: Iterable[object]) -> None:
        self.texts.update(str(each) for each in values if issubclass(type(each), str | PurePath))

    def _members(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, FunctionType) and is_users(value.__module__):
            yield from self.globals_of(value.__code__, value.__globals__)
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = held_by_builtin(value)
        if isinstance(value, CellType):
            self._note_texts(held)
        if not set(map(type, held)).issubset(ATOMS):
            if len(held) > SHORT and self._opened + len(held) > MAX_OBJECTS:
                self.unopened.add(name)
            else:
                self._opened += len(held)
                yield from ((name, member) for member in held)
        if type(value) not in (dict, list, tuple):  # a data set may be made of very many of these
            yield from ((name, member) for member in _attributes_and_code(value))


def _attributes_and_code(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__, value.__dict__.get("__wrapped__"))
        # A library's function may close over the user's objects, as ignite's update function does.
        yield vars(value) if is_users(value.__module__) else value.__closure__
    elif isinstance(value, type) and is_users(value.__module__):
        yield from value.__bases__
        yield from (
            member for name, member in vars(value).items() if not name.startswith(("__dataclass", "_abc"))
        )
    if is_restorable(value):
        yield from (type(value), vars(value))
    yield from attributes_outside_a_dict(value).values()


def attributes_outside_a_dict(value: Any) -> dict[str, Any]:
    """The attributes of a class that the user wrote, or those that an object of such a class keeps in slots."""
    if isinstance(value, type):
        members = vars(value).items() if is_users(value.__module__) else ()
        return {name: member for name, member in members if not name.startswith(("__", "_abc"))}
    if not hasattr(type(value), "__slots__") or not is_users(type(value).__module__):
        return {}
    slots = (
        name
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType)
    )
    return {name: getattr(value, name) for name in slots if hasattr(value, name)}
