"""Which optimizer holds the parameters that an expression names."""

from collections import Counter
from collections.abc import Iterable

import libcst as cst
import torch

from amp_nb.export.names import Names
from amp_nb.export.parsed_cell import argument
from amp_nb.export.values import (
    SUBSET,
    Defined,
    Group,
    Guessed,
    Live,
    Made,
    Part,
    Role,
    Value,
    is_item,
    last_name,
    lists_parameters,
)


class Ownership:
    def __init__(self, names: Names, optimizers: Iterable[Value]) -> None:
        self.names = names
        self.optimizers = list(dict.fromkeys(optimizers))
        self._held = {optimizer: self._holdings(optimizer) for optimizer in self.optimizers}

    def owners(self, values: Iterable[Value]) -> list[Value] | None:
        """The optimizers that hold these parameters or modules, or None unless they hold every one."""
        things = self._sources(values)
        found = [[each for each in self.optimizers if self._holds(each, thing)] for thing in things]
        if not found or not all(found):
            return None
        return [each for each in self.optimizers if any(each in owners for owners in found)]

    def inside(self, modules: Iterable[Value]) -> list[Value]:
        """The optimizers that hold nothing but parameters of these modules."""
        whole = set(modules)
        return [
            optimizer
            for optimizer, held in self._held.items()
            if all(self._is_among(thing, whole) for thing in held)
        ]

    def trains(self, module: Value) -> bool:
        """Whether any optimizer holds any parameter of a module."""
        held = [thing for things in self._held.values() for thing in things]
        return any(self._is_among(thing, {module}) or self._is_among(module, {thing}) for thing in held)

    def is_part(self, module: Value, others: set[Value]) -> bool:
        return self._is_among(module, others)

    def _holdings(self, optimizer: Value) -> set[Value]:
        if isinstance(optimizer, Live):
            return {Live(p) for group in optimizer.target.param_groups for p in group["params"]}
        if not isinstance(optimizer, Made):
            return set()
        held = self._sources(self.names.of(argument(optimizer.call, 0, "params")))
        # Two filters over one module are its groups with and without weight decay.
        subsets = Counter(
            each.owner for each in held if isinstance(each, Part) and each.name.startswith(SUBSET)
        )
        return held | {module for module, count in subsets.items() if count > 1}

    def _sources(self, values: Iterable[Value]) -> set[Value]:
        """The modules and single tensors that lists of parameters were drawn from."""
        found: set[Value] = set()
        for value in values:
            if isinstance(value, Group):
                found |= self._sources(each for item in value.items for each in item)
            elif isinstance(value, Live) and isinstance(value.target, list | tuple):
                found |= self._sources(map(Live, value.target))
            elif isinstance(value, Made) and isinstance(value.maker, Part) and lists_parameters(value):
                found.add(value.maker.owner)
            elif isinstance(value, Made) and last_name(value.maker) in ("filter", "chain"):
                lists = value.call.args[1:] if last_name(value.maker) == "filter" else value.call.args
                found |= self._sources(each for arg in lists for each in self.names.of(arg.value))
            elif isinstance(value, Part) and value.name.startswith(SUBSET):
                found |= {Part(each, value.name) for each in self._sources([value.owner])}
            elif isinstance(value, Part) and is_item(value) and not self.names.role(value):
                found |= self._sources([value.owner])
            else:
                found.add(value)
        return found

    def _holds(self, optimizer: Value, thing: Value) -> bool:
        if isinstance(optimizer, Guessed):
            return len(self.optimizers) == 1 and self.names.role(thing) is Role.MODULE
        return self._is_among(thing, {optimizer, *self._held[optimizer]})

    def _is_among(self, thing: Value, held: set[Value]) -> bool:
        if thing in held:
            return True
        if isinstance(thing, Part):
            return self._is_among(thing.owner, held)
        if isinstance(thing, Live):
            wanted = _trainable(thing)
            return bool(wanted) and wanted <= set().union(*map(_trainable, held))
        if isinstance(thing, Made):  # a layer that a held module's class makes
            home = self.names.cell.enclosing(thing.call, cst.ClassDef)
            return any(isinstance(each, Made) and each.maker == Defined(home) for each in held)
        return False


def _trainable(value: Value) -> set[int]:
    target = value.target if isinstance(value, Live) else None
    tensors = target.parameters() if isinstance(target, torch.nn.Module) else [target]
    return {id(each) for each in tensors if isinstance(each, torch.Tensor) and each.requires_grad}
