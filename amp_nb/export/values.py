"""What an expression may stand for, short of running it."""

import inspect
import sys
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

import libcst as cst
import torch


class Role(Enum):
    MODULE = torch.nn.Module
    OPTIMIZER = torch.optim.Optimizer
    SCHEDULER = torch.optim.lr_scheduler.LRScheduler
    LOADER = torch.utils.data.DataLoader
    DATASET = torch.utils.data.Dataset
    SCALER = torch.amp.GradScaler
    AUTOCAST = torch.autocast
    FUNCTION = torch.autograd.Function
    TENSOR = torch.Tensor


@dataclass(frozen=True, eq=False)
class Live:
    """An object that exists in the kernel."""

    target: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Live) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)


@dataclass(frozen=True)
class Imported:
    """A name in a package that the kernel has not loaded."""

    path: str


@dataclass(frozen=True)
class Defined:
    """A function, lambda or class of the cell. `bound` marks a method taken from an instance."""

    node: cst.FunctionDef | cst.Lambda | cst.ClassDef
    bound: bool = False


@dataclass(frozen=True)
class Made:
    """What a call of `maker` returns."""

    maker: "Value"
    call: cst.Call


@dataclass(frozen=True)
class Part:
    """An attribute of `owner`, or with a name like `[]` or `[0]` one of its items."""

    owner: "Value"
    name: str


@dataclass(frozen=True)
class Group:
    """A list, tuple or dict, by position."""

    items: tuple[frozenset["Value"], ...]


@dataclass(frozen=True)
class Guessed:
    """A name that nothing defines, known only by how it is used."""

    name: str
    role: Role


Value = Live | Imported | Defined | Made | Part | Group | Guessed
Values = frozenset[Value]
NOTHING: Values = frozenset()
SUBSET = "some of"  # starts the name of a Part that a filter has picked


def depth(value: Value) -> int:
    if isinstance(value, Group):
        return 1 + max((depth(each) for item in value.items for each in item), default=0)
    if isinstance(value, Made | Part):
        return 1 + depth(value.maker if isinstance(value, Made) else value.owner)
    return 0


def path(value: Value) -> str:
    """A dotted name that starts with the package a value comes from; empty when that is unknown."""
    if isinstance(value, Imported):
        return value.path
    if isinstance(value, Made):
        return path(value.maker)
    if isinstance(value, Part):
        return f"{owner}.{value.name}" if (owner := path(value.owner)) else ""
    if not isinstance(value, Live):
        return ""
    target = value.target
    if isinstance(target, ModuleType):
        return target.__name__
    named = target if inspect.isclass(target) or inspect.isroutine(target) else type(target)
    return f"{getattr(named, '__module__', None) or 'builtins'}.{getattr(named, '__name__', '')}"


def package(value: Value) -> str:
    return path(value).partition(".")[0]


def last_name(value: Value) -> str:
    return value.name if isinstance(value, Part) else path(value).rpartition(".")[2]


def is_item(value: Value) -> bool:
    return isinstance(value, Part) and value.name.startswith("[")


def lists_parameters(value: Value) -> bool:
    return isinstance(value, Made) and last_name(value.maker) in ("parameters", "named_parameters")


def live_class(value: Value) -> type | None:
    """The class of an instance, when that class exists in the kernel."""
    if isinstance(value, Live):
        return type(value.target)
    if isinstance(value, Made) and isinstance(value.maker, Live) and inspect.isclass(value.maker.target):
        return value.maker.target
    return None


def imported(dotted: str) -> Value:
    """Only torch's own packages are loaded for this: another import could start a device or take long."""
    if dotted.partition(".")[0] in ("torch", "torchvision") and dotted not in sys.modules:
        try:
            __import__(dotted)
        except (ImportError, RuntimeError):
            return Imported(dotted)
    if dotted.partition(".")[0] == "amp_nb" or dotted not in sys.modules:
        return Imported(dotted)
    return Live(sys.modules[dotted])


def from_kernel(target: Any) -> Value:
    value = Live(target)
    if package(value) == "amp_nb":
        return Imported("amp_nb" if path(value) == "amp_nb" else f"amp_nb.{last_name(value)}")
    return value


def live_attribute(owner: Live, name: str) -> Value:
    """Reads stored attributes only, since a property could do anything."""
    target = owner.target
    if isinstance(target, ModuleType):
        if name in vars(target):
            return Live(vars(target)[name])
        if package(owner) in ("torch", "torchvision", "transformers") and hasattr(target, name):
            return Live(getattr(target, name))
        return imported(f"{target.__name__}.{name}")
    if isinstance(target, torch.nn.Module):
        stored = dict(target.named_children()) | dict(target.named_parameters(recurse=False))
        if name in stored:
            return Live(stored[name])
    if not inspect.isclass(target) and name in getattr(target, "__dict__", ()):
        return Live(vars(target)[name])
    return Part(owner, name)
