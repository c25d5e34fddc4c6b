"""Puts the repairs in place for the length of a run."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from amp_nb.compat.dispatch import Registry
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.precision.repairs import methods, state, table

_lock = threading.RLock()
_keepers: list[state.ActiveRepairs] = []
_registries: dict[str, Registry] = {}  # by device


def repaired(
    device: str, dtype: torch.dtype, fired: Callable[[str, str], None]
) -> AbstractContextManager[None]:
    """Repair the ops that autocast mishandles on `device`, calling `fired(op, what)` at each change.

    Runs may nest or overlap, and may end on any thread. Both 16-bit dtypes are repaired whatever `dtype`
    is, since a cell can hold an autocast block of its own.
    """
    return _Listed(state.runs, state.ActiveRepairs(device, fired))


def kept_registered(device: str, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Keep the kernels registered, so that `repaired` is quick to enter. They change nothing outside it."""
    return _Listed(_keepers, state.ActiveRepairs(device, lambda op, what: None))


class _Listed:
    """The kernels and methods are in place while any run or keeper is listed."""

    def __init__(self, holders: list[state.ActiveRepairs], run: state.ActiveRepairs) -> None:
        self._holders, self._run = holders, run

    def __enter__(self) -> None:
        try:
            with _lock:
                self._run.thread = threading.get_ident()
                self._holders.append(self._run)
                if self._run.device not in _registries:
                    _register(self._run.device)
        except BaseException:
            self.__exit__()
            raise

    @uninterruptible
    def __exit__(self, *_: object) -> None:
        with _lock:
            if self._run in self._holders:
                self._holders.remove(self._run)
            if len(_registries) > 1 or not _keepers:
                _unregister_unused()
            if not state.runs:
                state.unmark_compiled_graphs()
        self._run.logits.forget()


def _unregister_unused() -> None:
    in_use = {user.device for user in state.runs + _keepers}
    for device in _registries.keys() - in_use:
        _registries.pop(device).clear()
    if not in_use:
        methods.remove()


def _register(device: str) -> None:
    registry = _registries[device] = Registry()
    registry.add(table.added_kernels(device))
    registry.add(table.replacing_kernels(device))
    methods.install()
