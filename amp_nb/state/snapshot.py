"""Saves the state that a cell can reach, and puts it back into the same objects."""

import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType
from typing import Any

import torch
from torch import Tensor

from amp_nb.backends.base import Backend
from amp_nb.compat.autograd import gradient_hooks, post_accumulate_hooks
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.spec.findings import Findings
from amp_nb.state.carried import CARRIED
from amp_nb.state.random_state import RandomState, generator_undo
from amp_nb.state.reach import Reach, attributes_outside_a_dict, is_users
from amp_nb.state.saved_data import SavedData

_CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, set, deque)
Undo = Callable[[], object]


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


def _restore_names(namespace: dict[str, Any], names: set[str], contents: dict[str, Any]) -> None:
    for name in names:
        if name in contents:
            namespace[name] = contents[name]
        else:
            namespace.pop(name, None)


def _restore_attributes(owner: object, attributes: dict[str, Any]) -> None:
    now = attributes_outside_a_dict(owner)
    for name in now.keys() - attributes.keys():
        delattr(owner, name)
    for name, value in attributes.items():
        if name not in now or now[name] is not value:
            setattr(owner, name, value)


def _restore_carried(saved: dict[int, Any]) -> None:
    """The entry of a model that has been freed since must stay away: a new model could get its id."""
    refill(CARRIED, {key: value for key, value in saved.items() if key in CARRIED})


class _TensorState:
    """All of a tensor but its values: which memory it shows, its gradient and its hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data, self.requires_grad = tensor, tensor.data, tensor.requires_grad
        gradient = tensor.grad if tensor.is_leaf else None
        self.gradient = None if gradient is None else gradient.detach().to("cpu", copy=True)
        self.hooks = [(find, dict(find(tensor) or {})) for find in (gradient_hooks, post_accumulate_hooks)]

    def restore(self) -> None:
        tensor = self.tensor
        if tensor.is_leaf:
            with torch.inference_mode(tensor.is_inference()):
                tensor.grad, tensor.data = None, self.data
                tensor.requires_grad = self.requires_grad and not tensor.is_inference()
                tensor.grad = None if self.gradient is None else self.gradient.to(tensor, copy=True)
        for find, hooks in self.hooks:
            if find(tensor) is not None:
                refill(find(tensor), hooks)


class Snapshot:
    """With a backend, it also saves the global random generators, and what models carry between runs.

    It leaves out whatever the snapshot `beside` has saved.
    """

    def __init__(self, backend: Backend | None = None, beside: "Snapshot | None" = None) -> None:
        self.reach: Reach = Reach(beside.reach if beside else None)
        self.has_optimizer = False
        self.open_files: list[io.IOBase] = []
        self._undo: list[Undo] = []
        self._data = SavedData()
        self._tensors: list[_TensorState] = []
        self._iterators: set[str] = set()
        self._owned: set[int] = set()  # the tensors of models and optimizers, which are copied at any size
        if backend is not None:
            self._undo.append(partial(RandomState.capture(backend).restore, backend))
            self._undo.append(partial(_restore_carried, dict(CARRIED)))

    def add_cell(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._undo.append(partial(refill, namespace, dict(namespace)))
        self.add(self.reach.globals_of(code, namespace))

    def add(self, roots: Iterable[tuple[str, Any]]) -> None:
        for name, value in self.reach.walk(roots):
            self._save(name, value)
        for namespace, names in self.reach.namespaces.values():
            contents = {name: namespace[name] for name in names if name in namespace}
            self._undo.append(partial(_restore_names, namespace, set(names), contents))

    @uninterruptible
    def restore(self) -> None:
        """Every step runs, even if one of them raises."""
        first_error = None
        for undo in reversed([*self._undo, *(each.restore for each in self._tensors), *self._data.undo]):
            try:
                undo()
            except BaseException as error:
                first_error = first_error or error
        if first_error:
            raise first_error

    def note_known_limits(self, findings: Findings) -> None:
        """What is plain before the cell has run."""
        if self._iterators:
            findings.warn(
                "not-undone",
                f"What a trial takes from {', '.join(sorted(self._iterators))} cannot be put back, so the trials "
                "may see different batches. Make the iterator inside the cell.",
                "iterators",
            )
        if self.reach.unopened:
            findings.note(
                "not-undone",
                f"There are too many objects in {', '.join(sorted(self.reach.unopened))} to copy. If the cell "
                "changes any of them in place, load them again afterwards.",
                "members",
            )

    def note_lasting_changes(self, findings: Findings) -> None:
        if changed := self._data.changed_without_a_copy():
            findings.warn(
                "not-undone",
                f"The cell changed {', '.join(changed)} in place, which is too large to keep a copy of. Load it again.",
                "data",
            )

    def _save(self, name: str, value: Any) -> None:
        if type(value) in _CONTAINERS:
            self._save_contents(value)
        elif type(value) is not tuple:
            self._save_object(name, value)

    def _save_contents(self, container: Any) -> None:
        contents = dict(container) if isinstance(container, dict) else list(container)
        self._undo.append(partial(refill, container, contents))

    def _save_object(self, name: str, value: Any) -> None:
        if attributes := attributes_outside_a_dict(value):
            self._undo.append(partial(_restore_attributes, value, attributes))
        if isinstance(value, Tensor):
            self._save_tensor(name, value)
        elif isinstance(value, torch.nn.Module):
            self._owned.update(map(id, value.buffers(recurse=False)))
            self._undo.append(partial(setattr, value, "__class__", type(value)))  # a lazy module changes it
        elif isinstance(value, torch.optim.Optimizer):
            self.has_optimizer = True
            self._owned.update(id(each) for state in value.state.values() for each in state.values())
        elif isinstance(value, dict | list) and is_users(type(value).__module__):
            self._save_contents(value)
        else:
            self._save_other(name, value)

    def _save_other(self, name: str, value: Any) -> None:
        if isinstance(value, CellType):
            with suppress(ValueError):  # not assigned yet
                self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
        elif undo := generator_undo(value):
            self._undo.append(undo)
        elif isinstance(value, io.IOBase):
            self.open_files.append(value)
        elif isinstance(value, Iterator):
            self._iterators.add(name)
        else:
            self._data.add_if_data(name, value)

    def _save_tensor(self, name: str, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            before = {"__class__": type(tensor), "data": tensor.data, "grad": None}
            self._undo += [partial(setattr, tensor, attribute, value) for attribute, value in before.items()]
        elif not tensor.is_meta:
            self._tensors.append(_TensorState(tensor))
            is_weight = isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
            self._data.add_tensor(name, tensor, at_any_size=is_weight or id(tensor) in self._owned)
