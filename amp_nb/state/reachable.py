"""The one walker of Python state: finds the objects that some code can reach, and so may change."""

import functools
import gc
import inspect
import io
import socket
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, TypeVar

import torch
from torch import nn

from amp_nb.compat.stack import PACKAGE
from amp_nb.state.sources import codes_in, is_users_file, variables_in

MAX_WORK = 1_000_000  # objects, and members of containers
ATOMS = (str, bytes, int, float, complex, type(None), range, torch.dtype, torch.device, torch.Size)
CONTAINERS = (dict, list, set, deque)
PLAIN_CONTAINERS = frozenset((*CONTAINERS, OrderedDict))
_ATOM_TYPES = frozenset((*ATOMS, bool))
# Their objects serve the whole process, often from other threads, and putting one back would break it.
_SERVICES = frozenset(
    {"amp_nb", "asyncio", "comm", "concurrent", "IPython", "ipykernel", "ipywidgets", "logging"}
    | {"matplotlib", "multiprocessing", "threading", "tqdm", "typing", "weakref", "zmq"}
)
_PLAIN = frozenset({"argparse", "builtins", "collections", "functools", "types"})
_DATA = frozenset({"numpy", "pandas", "random"})
# The objects of these packages write outside the process.
STORES = frozenset(
    {"sqlite3", "sqlalchemy", "duckdb", "psycopg", "psycopg2", "pymongo", "redis", "shelve", "dbm", "_gdbm"}
    | {"h5py", "zarr", "wandb", "mlflow", "comet_ml", "tensorboard", "tensorboardX"}
)
_OUTLETS = STORES | {"socket", "queue", "_queue", "mmap"}
_LIVE = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_LONG = 1000  # members


Answer = TypeVar("Answer")


def for_each_class(question: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """A cache that keeps no class alive, since one may close over a model."""
    answers: dict[int, Answer] = {}

    def ask(kind: type) -> Answer:
        if id(kind) not in answers:
            answers[id(kind)] = question(kind)
            weakref.finalize(kind, answers.pop, id(kind), None)
        return answers[id(kind)]

    return ask


class CannotRepeat(Exception):
    """The message completes "The call cannot be repeated exactly, because ..."."""


def is_users(module_name: str | None) -> bool:
    """Whether code comes from the notebook or the user's own files, rather than from a library."""
    if module_name in sys.builtin_module_names or (module_name or "").partition(".")[0] == "amp_nb":
        return False
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return module_name == "__main__" or file is None or is_users_file(file)


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@for_each_class
def _is_outlet(kind: type) -> bool:
    is_iterator = hasattr(kind, "__next__") and not is_users(kind.__module__)
    return is_iterator or package_of(kind) in _OUTLETS


def is_outlet(value: Any) -> bool:
    """Whether using it has effects that cannot be put back, as with an open file, a database or an iterator."""
    kind = type(value)  # isinstance would wake a lazy proxy
    if issubclass(kind, io.IOBase):
        return value is not sys.stdout and value is not sys.stderr and not value.closed
    return _is_outlet(kind)


class _Role(Enum):
    OPEN = auto()  # a module, a container or an object of the user's
    LIBRARY = auto()  # opened only so deep
    LEAF = auto()  # its state lies in no attribute
    CLOSED = auto()
    CODE = auto()  # a function, a class or a Python module, which counts by who wrote it


class Variables:
    """The names that some code uses in a namespace. A walk yields this in place of the whole namespace."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.names = {name for each in codes_in(code) for name in each.co_names}
        self.namespace, self._code = namespace, code

    def values(self) -> dict[str, Any]:
        return {name: self.namespace[name] for name, _ in variables_in(self._code) if name in self.namespace}


def attributes_outside_a_dict(value: Any) -> dict[str, Any]:
    """The attributes of a class or a Python module, or those that an object keeps in slots."""
    if issubclass(type(value), type | ModuleType):
        return {name: each for name, each in vars(value).items() if not name.startswith(("__", "_abc"))}
    found = {}
    for name in slots_of(type(value)):
        with suppress(AttributeError):  # not assigned yet
            found[name] = object.__getattribute__(value, name)
    return found


@for_each_class
def slots_of(kind: type) -> tuple[str, ...]:
    members = (x for each in kind.__mro__ if "__slots__" in vars(each) for x in vars(each))
    return tuple(name for name in members if type(inspect.getattr_static(kind, name)) is MemberDescriptorType)


def reachable(
    roots: Iterable[Any],
    limit: int = MAX_WORK,
    library_depth: int = 1,
    seen: dict[int, Any] | None = None,
    unopened: list[Any] | None = None,
    opens_modules: bool = True,
) -> Iterator[tuple[Any, bool]]:
    """Each object that the roots lead to, and whether the way to it passed through a library's object.

    Modules, containers and the user's own objects are opened wherever they lie. A library's objects are opened
    only `library_depth` deep, since one such as a trainer leads to the whole process. Objects in `seen` are left
    out. Raises CannotRepeat after `limit` objects and members; or with `unopened`, goes on, and puts each long
    container there instead of opening it.
    """
    seen = {} if seen is None else seen
    pending = deque((root, 0) for root in roots)
    while pending:
        value, depth = pending.popleft()
        kind = type(value)
        if kind in _ATOM_TYPES or id(value) in seen:
            continue
        if kind in PLAIN_CONTAINERS and not value:  # as most of a module's are
            seen[id(value)] = value
            yield value, depth > 0
            continue
        if (role := _role_of_class(kind)) is _Role.CODE:
            role = _role_of_code(value)
        if role is _Role.CLOSED or (role is _Role.LIBRARY and depth >= library_depth):
            continue
        seen[id(value)] = value
        if role is _Role.LEAF or (not opens_modules and issubclass(kind, nn.Module)):
            yield value, depth > 0
            continue
        held = (role is _Role.LIBRARY and _live_parts(value)) or _members(value)
        if (limit := limit - 1 - len(held)) < 0 and unopened is None:
            raise CannotRepeat("it can reach too many objects to put back")
        yield value, depth > 0
        if _ATOM_TYPES.issuperset(map(type, held)):
            continue
        if limit < 0 and unopened is not None and len(held) > _LONG:
            unopened.append(value)
        else:
            deeper = 0 if issubclass(kind, nn.Module) else depth + (role is _Role.LIBRARY)
            pending += [(member, deeper) for member in held if type(member) not in _ATOM_TYPES]


@for_each_class
def _role_of_class(kind: type) -> _Role:
    package = package_of(kind)
    if issubclass(kind, type | ModuleType | FunctionType):
        return _Role.CODE
    if issubclass(kind, nn.Module | Variables):
        return _Role.OPEN
    if issubclass(kind, (*ATOMS, PurePath)) or package in _SERVICES:
        return _Role.CLOSED
    if issubclass(kind, torch.Tensor | torch.Generator) or package in _DATA or _is_outlet(kind):
        return _Role.LEAF
    return _Role.OPEN if package in _PLAIN or is_users(kind.__module__) else _Role.LIBRARY


def _role_of_code(value: Any) -> _Role:
    if type(value) is FunctionType:
        file = value.__code__.co_filename
        return (
            _Role.OPEN if is_users_file(file) else _Role.CLOSED if file.startswith(PACKAGE) else _Role.LIBRARY
        )
    is_class = issubclass(type(value), type)
    is_own = is_users(value.__module__) if is_class else is_users_file(vars(value).get("__file__") or PACKAGE)
    return _Role.OPEN if is_own else _Role.CLOSED


def _live_parts(value: Any) -> list[Any]:
    """The files, threads and locks in a library's object. Its other attributes must stay in step with those."""
    if type(value).__module__ == "_csv":  # a writer has no attribute for its file
        return gc.get_referents(value)
    with suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
        return [each for each in attributes.values() if _is_live(type(each))]
    return []


@for_each_class
def _is_live(kind: type) -> bool:
    return issubclass(kind, _LIVE)


def _members(value: Any) -> Collection[Any]:
    kind = type(value)
    if kind is dict:
        return value.values()
    if kind in (list, tuple, set, frozenset, deque):
        return value
    if kind is Variables:
        return value.values().values()
    if kind is FunctionType:
        closure = value.__closure__ or ()
        if not is_users_file(value.__code__.co_filename):  # it may close over the user's objects
            return (*closure, vars(value).get("__wrapped__"))
        variables = Variables(value.__code__, value.__globals__)
        return (*closure, variables, value.__defaults__, value.__kwdefaults__, vars(value))
    if kind is CellType:
        with suppress(ValueError):  # not assigned yet
            return (value.cell_contents,)
        return ()
    if kind in (MethodType, BuiltinMethodType):
        return value.__self__, getattr(value, "__func__", None)
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if kind in (staticmethod, classmethod, property):
        return (value.fget, value.fset) if kind is property else (value.__func__,)
    if issubclass(kind, ModuleType):
        return list(attributes_outside_a_dict(value).values())
    if issubclass(kind, type):
        # The constructor has run already, and names what the object was built from, such as a data set.
        return [*value.__bases__, *(each for name, each in vars(value).items() if name != "__init__")]
    held = [kind, *attributes_outside_a_dict(value).values()]
    with suppress(AttributeError):
        held.append(object.__getattribute__(value, "__dict__"))
    if issubclass(kind, dict):
        return [*held, *dict.values(value)]
    return [*held, *value] if issubclass(kind, (*CONTAINERS, tuple)) else held
