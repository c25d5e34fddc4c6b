"""Puts the repairs in place for the length of a run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from amp_nb.compat.dispatch import Registry
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.precision.repairs import methods, state, table

_lock = threading.RLock()
_keepers: list[state.ActiveRepairs] = []
_added: dict[str, Registry] = {}
_replacing: dict[str, Registry] = {}


def repaired(
    device: str, dtype: torch.dtype, fired: Callable[[str, str], None]
) -> AbstractContextManager[None]:
    """Repair the ops that autocast mishandles on `device`, calling `fired(op, what)` at each change.

    Runs may nest or overlap, and may end on any thread. Both 16-bit dtypes are repaired whatever `dtype`
    is, since a cell can hold an autocast block of its own.
    """
    return _listed(state.runs, state.ActiveRepairs(device, fired))


def kept_registered(device: str, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Keep the kernels registered, so that `repaired` is quick to enter. They change nothing outside it."""
    return _listed(_keepers, state.ActiveRepairs(device, lambda op, what: None))


@contextmanager
def _listed(holders: list[state.ActiveRepairs], run: state.ActiveRepairs) -> Iterator[None]:
    try:
        with _lock:
            holders.append(run)
            _register(_added, run.device, table.added_kernels)
            if holders is state.runs:
                _register(_replacing, run.device, table.replacing_kernels)
                methods.install()
        yield
    finally:
        _leave(holders, run)


def _register(registries: dict[str, Registry], device: str, kernels: Callable[[str], table.Kernels]) -> None:
    if device in registries:
        return
    registry = Registry()
    try:
        registry.add(kernels(device))
        registries[device] = registry
    except BaseException:
        registries.pop(device, None)
        registry.clear()
        raise


@uninterruptible
def _leave(holders: list[state.ActiveRepairs], run: state.ActiveRepairs) -> None:
    with _lock:
        if run in holders:
            holders.remove(run)
        for registries, users in (_replacing, state.runs), (_added, state.runs + _keepers):
            for device in registries.keys() - {user.device for user in users}:
                registries[device].clear()
                del registries[device]
        if not state.runs and not _keepers:
            methods.remove()
        if not state.runs:
            state.unmark_compiled_graphs()
    run.logits.forget()
