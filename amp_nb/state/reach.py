"""Finds the objects that a piece of code can reach, and so may change."""

import argparse
import functools
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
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
MAX_MEMBERS = 100_000  # a longer container is data: its own contents are put back, but not theirs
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
    """Whether putting its attributes back is safe. A widget's, a file's or a figure's are not ours to touch."""
    kind = type(value)
    if not hasattr(value, "__dict__") or issubclass(kind, (type, FunctionType, torch.Tensor, random.Random)):
        return False
    package = str(kind.__module__).partition(".")[0]
    trainer = str(kind.__module__).startswith("transformers.trainer")
    return issubclass(kind, _STATEFUL) or package in _FRAMEWORKS or trainer or is_users(kind.__module__)


def names_in(code: CodeType) -> set[str]:
    return {name for each in codes_in(code) for name in each.co_names}


class Reach:
    def __init__(self) -> None:
        self.names: set[str] = set()  # every global and attribute that the user's code mentions
        self.namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}  # with the names used in each
        self._seen: dict[int, Any] = {}

    def knows(self, value: Any) -> bool:
        return id(value) in self._seen

    def globals_of(self, code: CodeType, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
        names = names_in(code)
        self.names |= names
        self._seen[id(namespace)] = namespace
        self.namespaces.setdefault(id(namespace), (namespace, set()))[1].update(names)
        return [(name, namespace[name]) for name in sorted(names) if name in namespace]

    def walk(self, roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Each new object, with the variable through which it was reached."""
        pending = deque(roots)
        while pending:
            name, value = pending.popleft()
            if issubclass(type(value), ATOMS) or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            yield name, value
            if isinstance(value, FunctionType) and is_users(value.__module__):
                pending += self.globals_of(value.__code__, value.__globals__)
                pending += zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            pending += ((name, member) for member in _members(value))


def _members(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and len(value) < MAX_MEMBERS:
        yield from dict.values(value)
    elif isinstance(value, list | tuple | set | frozenset | deque) and len(value) < MAX_MEMBERS:
        yield from value
    elif isinstance(value, CellType):
        try:
            yield value.cell_contents
        except ValueError:  # not assigned yet
            return
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__, value.__dict__.get("__wrapped__"))
        if is_users(value.__module__):
            yield vars(value)
        else:
            yield value.__closure__  # such as the model inside ignite's update function
    elif isinstance(value, type) and is_users(value.__module__):
        yield from value.__bases__
        yield from (
            member for name, member in vars(value).items() if not name.startswith(("__dataclass", "_abc"))
        )
    if is_restorable(value):
        yield from (type(value), vars(value))
    yield from attributes_outside_a_dict(value).values()


def attributes_outside_a_dict(value: Any) -> dict[str, Any]:
    """Those of a class of the user's own, or in the slots of its object."""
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
