"""Saves the Python state that some code can reach, tells what has changed, and puts it back in the same objects."""

import copy
import operator
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CellType, ModuleType
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.interrupts import uninterruptible
from amp_nb.state.containers import map_tensors, without_history
from amp_nb.state.random_state import generator_state, set_generator_state
from amp_nb.state.reachable import (
    CONTAINERS,
    MAX_WORK,
    PLAIN_CONTAINERS,
    CannotRepeat,
    Variables,
    attributes_outside_a_dict,
    is_outlet,
    reachable,
    slots_of,
)

MAX_ARRAY_BYTES = 1 << 20  # a larger NumPy array is a data set, and is not copied
_SMALL_BYTES = 1 << 16
_MISSING = object()
_MAY_HOLD_GRAPHS = frozenset({Tensor, tuple})


def refill(container: Any, contents: Any) -> None:
    """Give a dict, list, set or deque these contents, in place and in this order."""
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, dict):
        for key in [key for key in container if key not in contents]:
            del container[key]
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
        if list(container) != list(contents):  # pruning, for one, reorders a module's parameters
            for key in contents:
                container[key] = container.pop(key)
    else:
        container.clear()
        (container.extend if isinstance(container, deque) else container.update)(contents)


def _are_same(first: Any, second: Any) -> bool:
    """By identity, since comparing the user's objects would run their code."""
    if len(first) != len(second) or not all(map(operator.is_, first, second)):
        return False
    return not isinstance(first, dict) or all(map(operator.is_, dict.values(first), dict.values(second)))


def _contents(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _attributes(owner: Any) -> dict[str, Any]:
    if type(owner) is Variables:
        return owner.values()
    if type(owner) is CellType:
        with suppress(ValueError):  # not assigned yet
            return {"cell_contents": owner.cell_contents}
        return {}
    return attributes_outside_a_dict(owner)


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    now = _attributes(owner)
    if type(owner) is Variables:
        remove, assign = owner.namespace.pop, owner.namespace.__setitem__
    else:  # past the user's own __setattr__, which a frozen dataclass has too
        base: Any = type if isinstance(owner, type) else object
        remove, assign = base.__delattr__.__get__(owner), base.__setattr__.__get__(owner)
    for name in now.keys() - attributes.keys():
        if not (type(owner) is type(now[name]) is ModuleType):  # a second import would not set it again
            remove(name)
    for name, value in attributes.items():
        if now.get(name, _MISSING) is not value:
            assign(name, value)


class _Growing:
    """Stands for a large tensor that a call may replace by a longer one, as in a key-value cache.

    Holding the old one for every layer would double the cache.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._shape = weakref.ref(tensor), tensor.shape

    def found_in(self, successor: Any) -> Tensor:
        if (tensor := self._tensor()) is not None:
            return tensor
        shape = (
            successor.shape if isinstance(successor, Tensor) and successor.dim() == len(self._shape) else ()
        )
        if sum(map(operator.ne, shape, self._shape)) != 1 or shape < self._shape:
            raise CannotRepeat("the call replaced a tensor in its inputs")
        return successor[tuple(map(slice, self._shape))]


class SavedState:
    """It holds which objects every container and attribute names, small arrays, and random generators.

    The values of tensors are not copied: `tensors` lists them for a caller that has to. `outlets` lists what
    cannot be put back. The arguments are those of `reachable`.
    """

    def __init__(
        self,
        roots: Iterable[Any] = (),
        limit: int = MAX_WORK,
        library_depth: int = 1,
        beside: "SavedState | None" = None,
        opens_modules: bool = True,
    ) -> None:
        """Whatever `beside` has saved is left out."""
        self.tensors: list[Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self.outlets: list[Any] = []
        self.large_arrays: list[Any] = []
        self.generators: list[tuple[Any, Any]] = []  # each with its state
        self._containers: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []  # containers; a module has a dozen for hooks
        self._owners: list[tuple[Any, dict[str, Any]]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._seen: dict[int, Any] = dict(beside._seen) if beside else {}
        self._opens_modules = opens_modules
        self.add(roots, limit, library_depth)

    def add(self, roots: Iterable[Any], limit: int = MAX_WORK, library_depth: int = 1) -> None:
        for value, is_a_librarys in reachable(
            roots, limit, library_depth, self._seen, opens_modules=self._opens_modules
        ):
            self._save(value, is_a_librarys)

    def add_contents_of(self, dictionaries: Iterable[dict[Any, Any]]) -> None:
        """Without what those lead to, which is far quicker than `add`."""
        self._containers += [(each, dict(each)) for each in dictionaries if id(each) not in self._seen]

    def as_things_are_now(self) -> "SavedState":
        """The same objects, whether or not the roots still lead to them."""
        now = copy.copy(self)
        now._containers = [(each, _contents(each)) for each, _ in self._containers]
        now._containers += [(each, _contents(each)) for each in self._empty if each]
        now._empty = [each for each in self._empty if not each]
        now._owners = [(each, _attributes(each)) for each, _ in self._owners]
        now._arrays = [(each, each.copy()) for each, _ in self._arrays]
        now.generators = [(each, generator_state(each)) for each, _ in self.generators]
        return now

    def _save(self, value: Any, is_a_librarys: bool) -> None:
        kind = type(value)
        if kind in PLAIN_CONTAINERS and not value:
            self._empty.append(value)
        elif issubclass(kind, CONTAINERS):
            self._containers.append((value, _contents(value)))
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
        elif issubclass(kind, torch.nn.Module):
            self.modules.append(value)
        elif issubclass(kind, tuple):
            return
        elif issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
            self._add_array(value)
        elif (state := generator_state(value)) is not None:
            self.generators.append((value, state))
        elif is_outlet(value):
            self.outlets += [] if is_a_librarys else [value]
        elif issubclass(kind, type | ModuleType | CellType | Variables) or slots_of(kind):
            self._owners.append((value, _attributes(value)))

    def _add_array(self, array: Any) -> None:
        if array.nbytes > MAX_ARRAY_BYTES:
            self.large_arrays.append(array)
        elif array.flags.writeable:
            self._arrays.append((array, array.copy()))

    def knows(self, value: object) -> bool:
        return id(value) in self._seen

    def let_go_of_large_tensors(self) -> None:
        """One that has been freed by the time of `restore` is cut from the longer tensor that took its place."""
        self.tensors.clear()
        self._seen.clear()
        for _, contents in self._containers:
            for key, value in contents.items() if type(contents) is dict else enumerate(contents):
                if type(value) is Tensor and value.numel() * value.element_size() > _SMALL_BYTES:
                    contents[key] = _Growing(value)

    def let_go_of_graphs(self) -> None:
        """For a state that a graph holds, which would chain each step's graph to the one before."""
        self.tensors.clear()
        self._seen.clear()
        for _, contents in (*self._containers, *self._owners):
            is_dict = type(contents) is dict
            if not _MAY_HOLD_GRAPHS.isdisjoint(map(type, contents.values() if is_dict else contents)):
                for key, value in contents.items() if is_dict else enumerate(contents):
                    if type(value) in _MAY_HOLD_GRAPHS:
                        contents[key] = map_tensors(value, without_history)  # type: ignore[index]

    def changes(self) -> list[Any]:
        """The containers, objects, arrays and generators that are no longer as they were."""
        return [value for value, _ in self._changed()]

    def _changed(self) -> list[tuple[Any, Callable[[], object]]]:
        def undo(put_back: Callable[[Any, Any], object], value: Any, saved: Any) -> tuple[Any, Any]:
            return value, lambda: put_back(value, saved)

        return [
            *((each, each.clear) for each in filter(None, self._empty)),
            *(undo(_refill_grown, *each) for each in self._containers if not _are_same(*each)),
            *(undo(_set_attributes, x, was) for x, was in self._owners if not _are_same(_attributes(x), was)),
            *(undo(_overwrite, x, was) for x, was in self._arrays if x.tobytes() != was.tobytes()),
            *(undo(set_generator_state, x, was) for x, was in self.generators if _has_drawn(x, was)),
        ]

    @uninterruptible
    def restore(self) -> None:
        """It may be called again after each of several calls."""
        for _, put_back in self._changed():
            put_back()


def _refill_grown(container: Any, contents: Any) -> None:
    for key, value in contents.items() if type(contents) is dict else enumerate(contents):
        if type(value) is _Growing:
            present = dict(container.items() if type(contents) is dict else enumerate(container))
            contents[key] = value.found_in(present.get(key))
    refill(container, contents)


def _overwrite(array: Any, values: Any) -> None:
    array[...] = values


def _has_drawn(generator: object, earlier: Any) -> bool:
    now = generator_state(generator)
    return (
        not torch.equal(now, earlier)
        if isinstance(now, Tensor)
        else pickle.dumps(now) != pickle.dumps(earlier)
    )
