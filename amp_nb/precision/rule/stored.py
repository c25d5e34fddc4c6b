"""Widens the 16-bit tensors that a module or its hook stores: a sum would stall, and a later cell expects fp32."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.modules import buffers_of
from amp_nb.precision.rule.branches import users_hooks
from amp_nb.state.containers import HALVES, tensors_in, to_fp32
from amp_nb.state.reachable import Variables

LATEST_MEMBERS = 8  # of a list or a dict, which may be long
Slot = tuple[Any, Any]  # a container and a key


def _variables_of(hook: Any) -> Iterator[Slot]:
    """Where a hook can store: in its globals, in its closure's containers, and in the object that it belongs to."""
    function = getattr(hook, "func", hook)
    owner, function = getattr(function, "__self__", function), getattr(function, "__func__", function)
    homes = [getattr(owner, "__dict__", {}), dict(enumerate(getattr(hook, "args", ())))]
    if type(function) is FunctionType:
        yield from (
            (function.__globals__, x) for x in Variables(function.__code__, function.__globals__).values()
        )
        with suppress(ValueError):  # not assigned yet
            homes.append(dict(enumerate(each.cell_contents for each in function.__closure__ or ())))
    yield from ((home, name) for home in homes for name in home)


def _slots(module: nn.Module) -> Iterator[Slot]:
    yield from ((buffers_of(module), name) for name in buffers_of(module))
    attributes = ((vars(module), name) for name in vars(module))
    for home, name in chain(attributes, *map(_variables_of, users_hooks(module))):
        if type(value := home[name]) is list:
            yield from ((value, index) for index in range(len(value))[-LATEST_MEMBERS:])
        elif type(value) in (dict, defaultdict) and name not in ("_parameters", "_buffers", "_modules"):
            for key in islice(reversed(value), LATEST_MEMBERS):
                is_a_list = type(value[key]) is list and value[key]
                yield (value[key], len(value[key]) - 1) if is_a_list else (value, key)
        elif type(value) in (Tensor, tuple):
            yield home, name


def _halves_in(value: Any) -> list[Tensor]:
    is_short = type(value) is Tensor or (type(value) is tuple and len(value) <= LATEST_MEMBERS)
    return [each for each in tensors_in(value) if each.dtype in HALVES] if is_short else []


def _slots_with_halves(module: nn.Module) -> list[Slot]:
    return [(container, key) for container, key in _slots(module) if _halves_in(container[key])]


class StoredState:
    def __init__(self) -> None:
        # For each module, the slots that held 16 bits before its first call, and so by the user's choice.
        self._users: weakref.WeakKeyDictionary[nn.Module, set[tuple[int, Any]] | None]
        self._users = weakref.WeakKeyDictionary()
        self._unfinished: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def before_call(self, module: nn.Module) -> bool:
        """Whether to look again after the call. A model with 16-bit weights stores 16 bits without amp_nb too."""
        if type(module).__module__.startswith("torch.") and not users_hooks(module):
            return False
        if module not in self._users:
            has_16_bits = any(each.dtype in HALVES for each in islice(module.parameters(), 4))
            own = {(id(container), key) for container, key in _slots_with_halves(module)}
            self._users[module] = None if has_16_bits else own
        return self._users[module] is not None

    def after_call(self, module: nn.Module, is_last: bool = False) -> bool:
        """Whether it has stored any. One with a graph waits, as the cell may want its gradient."""
        own = self._users[module] or ()
        slots = [
            (container, key)
            for container, key in _slots_with_halves(module)
            if (id(container), key) not in own
        ]
        for container, key in slots:
            if is_last or not any(each.grad_fn for each in _halves_in(container[key])):
                container[key] = to_fp32(container[key])
            else:
                self._unfinished.add(module)
        return bool(slots)

    def holds_halves(self, module: nn.Module) -> bool:
        return module in self._unfinished

    def finish(self) -> None:
        with torch.enable_grad():
            while self._unfinished:
                self.after_call(self._unfinished.pop(), is_last=True)
