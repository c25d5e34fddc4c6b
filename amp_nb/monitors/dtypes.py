"""Records the dtype that each module computed, from a few calls of each model."""

import itertools
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.compiler import unwrapped
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.spec.report import ModuleRecord
from amp_nb.state.containers import dtype_name, tensors_in
from amp_nb.state.models import Model, Place, named_modules

MAX_MODELS = 64
MAX_RECORDS = 50_000
MAX_NEW_MODULES = 2000  # a loop may build a new module in each step


@dataclass
class _Tree:
    """What was seen of one model. Models that take turns in one variable share a tree."""

    has_weights: bool
    root: weakref.ref[nn.Module]
    order: dict[str, int] = field(default_factory=dict)
    records: dict[str, ModuleRecord] = field(default_factory=dict)


def _first_float(value: Any) -> torch.Tensor | None:
    return next((t for t in tensors_in(value) if t.is_floating_point() or t.is_complex()), None)


def _name(tensor: torch.Tensor | None) -> str | None:
    return None if tensor is None else dtype_name(tensor.dtype)


class Dtypes(Part):
    """Samples a model's first call, and its first in each other mode: training, evaluation, no autocast."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._trees: dict[tuple[str, str], _Tree] = {}
        self._homes: dict[int, tuple[weakref.ref[nn.Module], str, _Tree, str]] = {}  # by module id
        self._sampled: dict[int, set[tuple[bool, bool]]] = {}
        self._paths: dict[int, tuple[_Tree, str]] = {}
        self._unrecorded: set[int] = set()
        self._weightless_classes: set[type] = set()
        self._new_modules = 0
        self._records: tuple[ModuleRecord, ...] | None = ()
        run.events.model.listen(self._new_model)
        run.events.mode.listen(self._new_mode)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        self._new_modules += 1
        if model.has_weights:
            self._sampled.pop(id(module), None)
            if self._new_modules < MAX_NEW_MODULES:
                self._sampled[id(module)] = set()
        elif not model.is_transform and type(module) not in self._weightless_classes:
            self._weightless_classes.add(type(module))
            self._watch(module, has_weights=False)

    def _new_mode(self, module: nn.Module) -> None:
        modes = self._sampled.get(id(module))
        mode = module.training, torch.is_grad_enabled()
        if modes is not None and mode not in modes and not self.run.own_work:
            modes.add(mode)
            self._watch(module, has_weights=True)

    def _watch(self, module: nn.Module, has_weights: bool) -> None:
        place = self._widest(self.run.models.place(module))
        key = place.variable, type(unwrapped(place.owner)).__name__
        if key not in self._trees and len(self._trees) >= MAX_MODELS:
            return
        tree = self._trees.setdefault(key, _Tree(has_weights, weakref.ref(place.owner)))
        tree.has_weights |= has_weights
        if place.path not in tree.order:
            paths = dict.fromkeys(path for path, _ in named_modules(place.owner))
            tree.order = {path: index for index, path in enumerate(paths)}
            self._take_over_parts(tree, place)
        self._paths.update({id(each): (tree, path) for path, each in named_modules(module, place.path)})
        self._unrecorded.add(id(module))
        self.run.untimed = True
        self.run.around_every_module.add(self._record, innermost=True)  # before any return to fp32

    def _widest(self, place: Place) -> Place:
        """A model that no variable holds, such as a pipeline's, may be called both whole and in parts."""
        if id(place.owner) in self._homes:
            module, variable, tree, path = self._homes[id(place.owner)]
            if path and module() is place.owner and (root := tree.root()) is not None:
                return Place(variable, root, f"{path}.{place.path}".rstrip("."))
        return place

    def _take_over_parts(self, tree: _Tree, place: Place) -> None:
        roots = {id(root): key for key, each in self._trees.items() if (root := each.root()) is not None}
        for path, module in named_modules(place.owner):
            if len(self._homes) < MAX_RECORDS:
                self._homes[id(module)] = weakref.ref(module), place.variable, tree, path
            if path and id(module) in roots and self._trees[roots[id(module)]] is not tree:
                for record in self._trees.pop(roots[id(module)]).records.values():
                    name = f"{path}.{record.name}".rstrip(".")
                    tree.records.setdefault(name, replace(record, name=name, depth=name.count(".") + 1))
                self._records = None

    def _record(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        __tracebackhide__ = True
        if self.run.own_work:  # such as the fp32 check, which comes before the call that is to be seen
            return proceed(module, args, kwargs)
        try:
            output = proceed(module, args, kwargs)
            known = self._paths.pop(id(module), None)
            if known is not None and not in_backward():
                self._note(*known, module, _first_float((args, kwargs)), output)
            return output
        except Exception:
            self._sampled.get(id(module), set()).discard((module.training, torch.is_grad_enabled()))
            raise
        finally:
            self._unrecorded.discard(id(module))
            if not self._unrecorded:
                self._paths.clear()
                self.run.around_every_module.discard(self._record)

    def _note(self, tree: _Tree, path: str, module: nn.Module, first_input: Any, output: Any) -> None:
        result = _first_float(output)
        if result is None:
            result = next(tensors_in(output), None)
        if result is None or len(tree.records) >= MAX_RECORDS:
            return
        self.run.observed.add((result.device.type, dtype_name(result.dtype)))
        earlier = tree.records.get(path)
        if earlier is not None and (earlier.dtype != "float32" or not module.training):
            return  # the first sight stands, unless training then ran it in 16 bits
        plain = unwrapped(module)
        tree.records[path] = ModuleRecord(
            name=path,
            type=type(plain).__name__,
            dtype=dtype_name(result.dtype),
            input_dtype=_name(first_input),
            param_dtype=_name(next(plain.parameters(recurse=False), None)),
            depth=path.count(".") + 1 if path else 0,
            leaf=next(plain.children(), None) is None,
        )
        self._records = None

    def frame(self) -> dict[str, Any]:
        if self._records is None:
            trees = [(variable, tree) for (variable, _), tree in list(self._trees.items()) if tree.records]
            lone = sum(tree.has_weights for _, tree in trees) == 1
            self._records = tuple(
                itertools.chain.from_iterable(
                    _named(name, tree, lone and tree.has_weights) for name, tree in trees
                )
            )
        return {"modules": self._records}


def _named(variable: str, tree: _Tree, lone: bool) -> list[ModuleRecord]:
    records = sorted(tree.records.values(), key=lambda record: tree.order.get(record.name, len(tree.order)))
    return [
        replace(each, model=variable, name=each.name if lone else f"{variable}.{each.name}".rstrip("."))
        for each in records
    ]
