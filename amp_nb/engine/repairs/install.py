"""Puts the repairs in place for the length of a run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from amp_nb.engine.repairs import methods, state
from amp_nb.engine.repairs.table import kernels_for
from amp_nb.internals.dispatch import Registry

_lock = threading.RLock()
_registries: dict[str, Registry] = {}


@contextmanager
def repaired(device: str, dtype: torch.dtype, fired: Callable[[str, str], None]) -> Iterator[None]:
    """Repair the ops that autocast mishandles on `device`, calling `fired(op, what)` at each change.

    Runs may nest or overlap, and may end on any thread. Both 16-bit dtypes are repaired whatever `dtype`
    is, since a cell can hold an autocast block of its own.
    """
    run = state.Run(device, fired)
    try:
        with _lock:
            state.runs.append(run)
            methods.install()
            if device not in _registries:
                _registries[device] = Registry()
                _registries[device].add(kernels_for(device))
        yield
    finally:
        try:
            _leave(run)
        except KeyboardInterrupt:
            _leave(run)
            raise


def _leave(run: state.Run) -> None:
    """Safe to repeat from any point."""
    with _lock:
        if run in state.runs:
            state.runs.remove(run)
        for device in _registries.keys() - {other.device for other in state.runs}:
            _registries[device].clear()
            del _registries[device]
        if not state.runs:
            methods.remove()
            state.unmark_compiled_graphs()
    run.logits.forget()
