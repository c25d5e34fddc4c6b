"""Puts back what a call of a model changed, so that it can be called again as if for the first time.

Unlike a Snapshot it copies no weight and no input. It keeps the contents of containers and attributes, and the
values of a tensor only when it is told that the tensor is about to be written to.
"""

import io
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.state.random_state import generator_undo
from amp_nb.state.reachable import is_users
from amp_nb.state.saved_state import refill
from amp_nb.state.sources import codes_in, is_users_file

MAX_OBJECTS = 200_000
MAX_MEMBERS = 10_000  # a longer container is data, and only its length is kept
_SMALL_BYTES = 1 << 16
_ARRAY_BYTES = 1 << 20  # a larger NumPy array is data, and is not copied
_LEAVES = (str, bytes, int, float, complex, type(None), ModuleType, Tensor, torch.dtype, torch.device)
_MISSING = object()


class CannotRollBack(Exception):
    """The message completes "The batch could not be replayed, because ..."."""


@dataclass(frozen=True)
class _Growing:
    """Stands for a large tensor that a call may replace by a longer one, as in a key-value cache.

    Holding the old one for every layer would double the cache.
    """

    tensor: Callable[[], Tensor | None]
    shape: torch.Size

    def found_in(self, successor: Any) -> Tensor:
        if (tensor := self.tensor()) is not None:
            return tensor
        sizes = (
            successor.shape if isinstance(successor, Tensor) and successor.dim() == len(self.shape) else ()
        )
        if sum(new != old for new, old in zip(sizes, self.shape, strict=False)) != 1 or sizes < self.shape:
            raise CannotRollBack("the call replaced a tensor in its inputs")
        return successor[tuple(map(slice, self.shape))]


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        contents = {
            k: v.found_in(container.get(k)) if type(v) is _Growing else v for k, v in contents.items()
        }
    if container or contents:
        refill(container, contents)


def _rebind(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is _MISSING:
            namespace.pop(name, None)
        elif namespace.get(name, _MISSING) is not value:
            namespace[name] = value


class Rollback:
    def __init__(
        self, inputs: Any, models: Iterable[nn.Module] = (), holds_large_tensors: bool = True
    ) -> None:
        """Everything inside `inputs` is covered. Inside `models`, modules and the user's own objects are."""
        self.saved_bytes = 0
        self._holds_large_tensors = holds_large_tensors
        self._undo: list[Callable[[], object]] = []
        self._writes: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}
        self._walk([inputs], opens_any_object=True)
        self._walk(models, opens_any_object=False)

    def keep_attributes(self, module: nn.Module) -> None:
        """Cover which objects a module's own attributes name, and nothing inside them."""
        self._undo.append(partial(_refill, vars(module), dict(vars(module))))

    def before_write(self, tensor: Tensor) -> None:
        if torch.is_grad_enabled() and not tensor.is_leaf:
            raise CannotRollBack("it changes in place a tensor that belongs to an earlier graph")
        data = tensor.data
        self.saved_bytes += data.numel() * data.element_size()
        self._writes.append(
            partial(_put_back, tensor, data, data.clone(), tensor.requires_grad, tensor.is_leaf)
        )

    def restore(self) -> None:
        """It may be called after each of several calls."""
        while self._writes:
            self._writes[-1]()
            self._writes.pop()
        self.saved_bytes = 0
        for undo in self._undo:
            undo()

    def _walk(self, roots: Iterable[Any], opens_any_object: bool) -> None:
        pending = list(roots)
        for item in pending:
            if issubclass(type(item), _LEAVES) or id(item) in self._seen:
                continue
            if len(self._seen) > MAX_OBJECTS:
                raise CannotRollBack("it holds too many objects to put back")
            self._seen[id(item)] = item
            pending += self._keep(item, opens_any_object)

    def _keep(self, item: Any, opens_any_object: bool) -> Iterable[Any]:
        """Note how to restore one object, and return the objects inside it."""
        kind = type(item)
        if issubclass(kind, dict | list | set | deque):
            return self._keep_container(item)
        if issubclass(kind, tuple):
            return item if len(item) < MAX_MEMBERS else ()
        if kind is CellType:
            with suppress(ValueError):  # not assigned yet
                self._undo.append(partial(setattr, item, "cell_contents", item.cell_contents))
                return [item.cell_contents]
        if kind is FunctionType:
            return self._keep_variables_of(item)
        if issubclass(kind, type):
            return self._keep_class(item) if is_users(item.__module__) else ()
        if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and not is_users(kind.__module__):
            raise CannotRollBack(f"it can reach an iterator ({kind.__name__}), which a replay would use up")
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            if item.flags.writeable and item.nbytes <= _ARRAY_BYTES:
                self._undo.append(partial(item.__setitem__, ..., item.copy()))
            return ()
        if undo := generator_undo(item):
            self._undo.append(undo)
        if undo or not hasattr(item, "__dict__"):
            return ()
        if is_users(kind.__module__):
            return [vars(item), *kind.__mro__]
        return [vars(item)] if opens_any_object or issubclass(kind, nn.Module | SimpleNamespace) else ()

    def _keep_class(self, kind: type) -> Iterable[Any]:
        """Its methods lead to the variables that they name, and its other attributes may be counters."""
        members = {name: each for name, each in vars(kind).items() if name != "__init__"}
        data = {name: each for name, each in members.items() if not name.startswith("__")}
        self._undo.append(partial(_reassign, kind, data))
        return [*data.values(), *(each for each in members.values() if type(each) is FunctionType)]

    def _keep_container(self, item: Any) -> Iterable[Any]:
        if len(item) >= MAX_MEMBERS:
            if type(item) is list:
                self._undo.append(partial(item.__delitem__, slice(len(item), None)))
            return ()
        if not isinstance(item, dict):
            self._undo.append(partial(_refill, item, list(item)))
            return list(item)
        contents = dict(dict.items(item))
        members = list(contents.values())
        for key, value in () if self._holds_large_tensors else list(contents.items()):
            if type(value) is Tensor and value.numel() * value.element_size() > _SMALL_BYTES:
                contents[key] = _Growing(weakref.ref(value), value.shape)
        self._undo.append(partial(_refill, item, contents))
        return members

    def _keep_variables_of(self, function: FunctionType) -> Iterable[Any]:
        """A forward that the user wrote may count its calls in a global variable, or log into a list."""
        if not is_users_file(function.__code__.co_filename):
            return ()
        names = {name for code in codes_in(function.__code__) for name in code.co_names}
        values = {name: function.__globals__.get(name, _MISSING) for name in names}
        self._undo.append(partial(_rebind, function.__globals__, values))
        return [*values.values(), *(function.__closure__ or ())]


def _reassign(kind: type, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if vars(kind).get(name, _MISSING) is not value:
            setattr(kind, name, value)


def _put_back(tensor: Tensor, data: Tensor, values: Tensor, required_grad: bool, was_leaf: bool) -> None:
    if was_leaf and not tensor.is_leaf:  # the write gave it a history
        tensor.detach_()
    # Through .data, so that a graph which saved this tensor sees no further change.
    tensor.data = data.copy_(values) if data.shape == values.shape else values
    if was_leaf and tensor.requires_grad != required_grad:
        tensor.requires_grad_(required_grad)


class _GeneratorSearch(Rollback):
    def __init__(self, model: nn.Module) -> None:
        self.found: list[object] = []
        with suppress(CannotRollBack):
            super().__init__((), [model])

    def _keep(self, item: Any, opens_any_object: bool) -> Iterable[Any]:
        if generator_undo(item):
            self.found.append(item)
            return ()
        try:
            return super()._keep(item, opens_any_object)
        except CannotRollBack:
            return ()


def generators_of(model: nn.Module) -> list[object]:
    """The random generators in a model's attributes, and in the variables that the user's `forward` names."""
    return _GeneratorSearch(model).found
