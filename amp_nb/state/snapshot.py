"""Saves the state that a cell can reach, and puts it back into the same objects."""

import io
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType
from typing import Any

import torch
from torch import Tensor

from amp_nb.backends.base import Backend
from amp_nb.compat.autograd import gradient_hooks, post_accumulate_hooks, version
from amp_nb.spec.findings import Findings
from amp_nb.state.carried import CARRIED
from amp_nb.state.random_state import RandomState
from amp_nb.state.reach import Reach, attributes_outside_a_dict, is_users

MAX_DATA_BYTES = 256 * 2**20  # a larger array that belongs to no model is a data set, and is not copied
_WRITING = {
    "save",
    "savez",
    "savefig",
    "save_pretrained",
    "save_file",
    "dump",
    "write",
    "write_text",
    "to_csv",
}
_CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, set, deque)
Undo = Callable[[], object]


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, dict):
        for key in [key for key in container if key not in contents]:
            del container[key]
        for key, value in contents.items():
            if key not in container or container[key] is not value:
                container[key] = value
        if list(container) != list(contents):  # the order of a model's parameters, after pruning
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


def _restore_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    now = attributes_outside_a_dict(owner)
    for name in now.keys() - attributes.keys():
        delattr(owner, name)
    for name, value in attributes.items():
        if name not in now or now[name] is not value:
            setattr(owner, name, value)


def _restore_table(table: Any, saved: Any) -> None:
    with suppress(RuntimeError, TypeError, ValueError):  # a cell may hold an array, which has no plain ==
        if table.equals(saved):
            return
    type(table).__init__(table, saved.copy())
    table.attrs = saved.attrs


class _SavedTensor:
    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.tensor, self.data, self.requires_grad = tensor, tensor.data, tensor.requires_grad
        self.values = tensor.detach().to("cpu", copy=True) if copied else None
        self.version = version(tensor)
        gradient = tensor.grad if tensor.is_leaf else None
        self.gradient = None if gradient is None else gradient.detach().to("cpu", copy=True)
        self.hooks = [(find, dict(find(tensor) or {})) for find in (gradient_hooks, post_accumulate_hooks)]

    def changed_beyond_repair(self) -> bool:
        return self.values is None and version(self.tensor) != self.version

    def restore(self) -> None:
        tensor = self.tensor
        with torch.inference_mode(tensor.is_inference()):
            if tensor.is_leaf:
                tensor.grad, tensor.data = None, self.data
                tensor.requires_grad = self.requires_grad and not tensor.is_inference()
                tensor.grad = None if self.gradient is None else self.gradient.to(tensor, copy=True)
            if self.values is not None and not self._is_unchanged(self.values):
                tensor.data.copy_(self.values)
        for find, hooks in self.hooks:
            if find(tensor) is not None:
                _refill(find(tensor), hooks)

    def _is_unchanged(self, values: Tensor) -> bool:
        # Data may be read-only, expanded or mapped from a file, so it is written to only if it must be.
        if self.requires_grad or values.layout is not torch.strided:
            return False
        now = self.tensor.detach().cpu()
        return torch.equal(now, values) or bool(((now == values) | (now.isnan() & values.isnan())).all())


class Snapshot:
    """Every copy is in host memory."""

    def __init__(self, backend: Backend | None = None) -> None:
        self.reach = Reach()
        self.has_optimizer = False
        self._undo: list[Undo] = []
        self._tensors: list[tuple[str, _SavedTensor]] = []
        self._iterators: set[str] = set()
        self._owned: set[int] = set()  # the tensors of models and optimizers, which are copied at any size
        if backend is not None:
            self._save_generators(backend)

    def add_cell(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._undo.append(partial(_refill, namespace, dict(namespace)))
        self.add(self.reach.globals_of(code, namespace))

    def add(self, roots: Iterable[tuple[str, Any]]) -> None:
        for name, value in self.reach.walk(roots):
            self._save(name, value)
        for namespace, names in self.reach.namespaces.values():
            contents = {name: namespace[name] for name in names if name in namespace}
            self._undo.append(partial(_restore_names, namespace, set(names), contents))

    def restore(self) -> None:
        """Complete even if Stop is pressed meanwhile."""
        stopped = None
        steps = [*self._undo, *(saved.restore for _, saved in self._tensors)]
        while steps:
            try:
                steps[-1]()
                steps.pop()
            except KeyboardInterrupt as interrupt:
                stopped = interrupt
        if stopped:
            raise stopped

    def note_limits(self, findings: Findings) -> None:
        if self._iterators:
            findings.warn(
                "not-undone",
                f"What the runs took from {', '.join(sorted(self._iterators))} cannot be put back, so they may "
                "have seen different batches. Make the iterator inside the cell.",
                "iterators",
            )
        if changed := sorted({name for name, saved in self._tensors if saved.changed_beyond_repair()}):
            findings.warn(
                "not-undone",
                f"The cell changed {', '.join(changed)} in place, which is too large to keep a copy of. Load it again.",
                "data",
            )
        if self.reach.names & _WRITING:
            findings.note(
                "not-undone", "Files that the runs wrote stay as the last run left them. Check them.", "files"
            )

    def _save_generators(self, backend: Backend) -> None:
        self._undo += [
            partial(RandomState.capture(backend).restore, backend),
            partial(_refill, CARRIED, dict(CARRIED)),
        ]

    def _save(self, name: str, value: Any) -> None:
        numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
        if attributes := attributes_outside_a_dict(value):
            self._undo.append(partial(_restore_attributes, value, attributes))
        if isinstance(value, torch.nn.Module):
            self._owned.update(map(id, value.buffers(recurse=False)))
            self._undo.append(partial(setattr, value, "__class__", type(value)))  # a lazy module changes it
        elif isinstance(value, torch.optim.Optimizer):
            self.has_optimizer = True
            self._owned.update(id(each) for state in value.state.values() for each in state.values())
        if isinstance(value, Tensor):
            self._save_tensor(name, value)
        elif type(value) in _CONTAINERS or (
            isinstance(value, dict | list) and is_users(type(value).__module__)
        ):
            self._undo.append(
                partial(_refill, value, dict(value) if isinstance(value, dict) else list(value))
            )
        elif isinstance(value, CellType):
            with suppress(ValueError):  # not assigned yet
                self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif numpy and isinstance(value, numpy.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif numpy and isinstance(value, numpy.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif (
            numpy
            and type(value) is numpy.ndarray
            and value.flags.writeable
            and value.nbytes <= MAX_DATA_BYTES
        ):
            self._undo.append(partial(numpy.copyto, value, value.copy()))
        elif pandas and type(value) is pandas.DataFrame and value.memory_usage().sum() <= MAX_DATA_BYTES:
            self._undo.append(partial(_restore_table, value, value.copy()))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._iterators.add(name)

    def _save_tensor(self, name: str, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            kind, data = type(tensor), tensor.data
            self._undo += [
                partial(setattr, tensor, "__class__", kind),
                partial(setattr, tensor, "data", data),
            ]
            self._undo.append(partial(setattr, tensor, "grad", None))
        elif not tensor.is_meta:
            owned = (
                isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad or id(tensor) in self._owned
            )
            copied = owned or tensor.numel() * tensor.element_size() <= MAX_DATA_BYTES
            self._tensors.append((name, _SavedTensor(tensor, copied)))
