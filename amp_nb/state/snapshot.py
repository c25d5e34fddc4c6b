"""Saves all that a cell can reach, with the values of its tensors, and knows what it cannot put back."""

import io
import mmap
import os
import socket
import stat
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from amp_nb.backends.base import Backend
from amp_nb.compat.autograd import gradient_hooks, post_accumulate_hooks
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.spec.findings import Findings
from amp_nb.state.carried import CARRIED
from amp_nb.state.random_state import RandomState
from amp_nb.state.reachable import MAX_WORK, STORES, Variables, is_outlet, package_of, reachable
from amp_nb.state.saved_data import SavedData
from amp_nb.state.saved_state import SavedState, refill

LIBRARY_DEPTH = 6  # a Lightning trainer keeps its count of steps five objects down


def _restore_carried(saved: dict[int, Any]) -> None:
    """The entry of a model that has been freed since must stay away: a new model could get its id."""
    refill(CARRIED, {key: value for key, value in saved.items() if key in CARRIED})


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved.items() - os.environ.items())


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


def _written_outside(value: Any) -> str | None:
    """What it is, if using it can change something outside the process."""
    kind = type(value)
    with suppress(OSError, ValueError):  # it is closed, or has no descriptor
        if issubclass(kind, io.IOBase) and is_outlet(value) and value.writable() and value.fileno() > 2:
            is_terminal = stat.S_ISCHR(os.fstat(value.fileno()).st_mode)  # or /dev/null
            return None if is_terminal else f"the open file {getattr(value, 'name', value.fileno())}"
        if issubclass(kind, mmap.mmap) and not memoryview(value).readonly:
            return "a writable memory map"
    package = package_of(kind)
    if package == "h5py" and not (value and hasattr(value, "file") and value.file.mode != "r"):
        return None
    return f"a {package} {kind.__name__}" if package in STORES else None


def _variables_of(value: Any) -> dict[str, Any]:
    """The globals that some code uses, or what a function closes over."""
    if type(value) is FunctionType:
        with suppress(ValueError):  # one is not assigned yet
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return {name: cell.cell_contents for name, cell in cells}
    return value.values() if type(value) is Variables else {}


def _rewind(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


class Snapshot(SavedState):
    """With a backend, it also saves the process's own state: generators, environment, and what models carry.

    It leaves out whatever the snapshot `beside` has saved.
    """

    def __init__(self, backend: Backend | None = None, beside: "Snapshot | None" = None) -> None:
        super().__init__(beside=beside)
        self.has_optimizer = False
        self.words: list[set[str]] = []  # the names and attributes in each piece of the user's code
        self._name = ""  # of the variable that leads to the object that is being saved
        self._constructors: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._data = SavedData()
        self._outside: dict[str, str] = {}
        self._iterators: set[str] = set()
        self._too_long: set[str] = set()
        self._owned: set[int] = set()  # the tensors of models and optimizers, which are copied at any size
        if backend is not None:
            self._undo += [
                partial(RandomState.capture(backend).restore, backend),
                partial(_restore_carried, dict(CARRIED)),
                partial(_restore_environment, dict(os.environ)),
                partial(torch.set_default_dtype, torch.get_default_dtype()),
                partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            ]

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._seen[id(namespace)] = namespace
        self._undo.append(partial(refill, namespace, dict(namespace)))
        variables = Variables(code, namespace)
        self.words.append(variables.names)
        self.add_named(variables.values())

    def add_named(self, roots: Mapping[str, Any]) -> None:
        names = {id(value): name for name, value in roots.items()}
        for root_name, root in sorted(roots.items()):
            pending: list[Any] = [root]
            unopened: list[Any] = []
            while pending:
                self._constructors = []
                for value, is_a_librarys in reachable(pending, MAX_WORK, LIBRARY_DEPTH, self._seen, unopened):
                    names.update({id(each): name for name, each in _variables_of(value).items()})
                    self._name = names.get(id(value), root_name)
                    self._save(value, is_a_librarys)
                pending = self._constructors  # which the walker leaves out, but a whole cell may call
            self._too_long.update(names.get(id(each), root_name) for each in unopened)

    @uninterruptible
    def restore(self) -> None:
        """Every step runs, even if one of them raises."""
        with ExitStack() as steps:
            for undo in (super().restore, *self._undo, *self._data.undo):
                steps.callback(undo)

    def written_outside(self) -> dict[str, str]:
        """What each variable leads to that is written outside the process, and cannot be put back."""
        return self._outside | dict.fromkeys(self._data.mapped_files, "a writable memmap too large to copy")

    def note_known_limits(self, findings: Findings) -> None:
        """What is plain before the cell has run."""
        if self._iterators:
            findings.warn(
                "not-undone",
                f"What a trial takes from {', '.join(sorted(self._iterators))} cannot be put back, so the trials "
                "may see different batches. Make the iterator inside the cell.",
                "iterators",
            )
        if self._too_long:
            findings.note(
                "not-undone",
                f"There are too many objects in {', '.join(sorted(self._too_long))} to copy. If the cell "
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

    def _save(self, value: Any, is_a_librarys: bool) -> None:
        kind = type(value)
        if kind in (dict, list, tuple):  # a data set may be made of very many of these
            return super()._save(value, is_a_librarys)
        if issubclass(kind, Tensor):
            return self._save_tensor(value)
        if is_outlet(value):
            return self._save_outlet(value, is_a_librarys)
        if self._data.add_if_data(self._name, value):
            return None
        if issubclass(kind, torch.nn.Module):
            self._owned.update(map(id, value.buffers(recurse=False)))
            self._undo.append(partial(setattr, value, "__class__", kind))  # a lazy module changes it
        elif issubclass(kind, torch.optim.Optimizer):
            self.has_optimizer = True
            self._owned.update(id(each) for state in value.state.values() for each in state.values())
        elif issubclass(kind, type):
            self._constructors.append(vars(value).get("__init__"))
        elif kind is Variables:
            self.words.append(value.names)
        return super()._save(value, is_a_librarys)

    def _save_outlet(self, value: Any, is_a_librarys: bool) -> None:
        if what := _written_outside(value):
            self._outside.setdefault(self._name, what)
        elif type(value) in (io.StringIO, io.BytesIO):
            self._undo.append(partial(value.__setstate__, value.__getstate__()))
        elif isinstance(value, io.IOBase):
            with suppress(OSError, ValueError):  # it cannot seek
                if not (is_a_librarys or value.writable()):
                    self._undo.append(partial(_rewind, value, value.tell()))
        elif is_a_librarys or package_of(type(value)) in (*STORES, "mmap"):
            return
        elif isinstance(value, socket.socket):
            self._outside.setdefault(self._name, "a socket")
        else:
            self._iterators.add(self._name)

    def _save_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            before = {"__class__": type(tensor), "data": tensor.data, "grad": None}
            self._undo += [partial(setattr, tensor, *each) for each in before.items()]
        elif not tensor.is_meta:
            self._undo.append(_TensorState(tensor).restore)
            is_weight = isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
            self._data.add_tensor(self._name, tensor, at_any_size=is_weight or id(tensor) in self._owned)
