"""Keeps autocast out of data loading, where it would round coordinates and corrupt pixels."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from amp_nb.compat.compiler import never_compiled
from amp_nb.compat.kernels import LOADER_FETCH
from amp_nb.compat.patches import Patch
from amp_nb.core.bystanders import on_older_thread
from amp_nb.core.context import Part
from amp_nb.core.module_calls import PAUSED, THREAD

_START: Patch["Loaders"] = Patch(DataLoader, "__iter__")
_FETCH: Patch["Loaders"] = Patch(*LOADER_FETCH)


@_START.stand_in
@never_compiled
def start_loader(loader: Any) -> Any:
    __tracebackhide__ = True
    return _START.owner.paused(_START.original, loader) if _START.owner else _START.original(loader)


@_FETCH.stand_in
@never_compiled
def fetch_batch(iterator: Any) -> Any:
    __tracebackhide__ = True
    return _FETCH.owner.paused(_FETCH.original, iterator) if _FETCH.owner else _FETCH.original(iterator)


class Loaders(Part):
    patches = (_START, _FETCH)

    def paused(self, load: Callable[[Any], Any], loader: Any) -> Any:
        __tracebackhide__ = True
        where, run = THREAD.where, self.run
        if where == PAUSED or on_older_thread(run):
            return load(loader)
        suspend = run.plan.autocast and torch.is_autocast_enabled(run.plan.device)
        for listener in run.events.fetch.listeners:
            listener()
        mode = run.cell_mode if run.cell_mode is not None and run.cell_mode.suspend() else None
        try:
            THREAD.where = PAUSED
            if suspend:
                torch.set_autocast_enabled(run.plan.device, False)
            result = load(loader)
            if load is _FETCH.original:
                for given in run.events.batch.listeners:
                    given(loader, result)
            return result
        finally:
            THREAD.where = where
            if mode is not None:
                mode.resume()
            if suspend:
                torch.set_autocast_enabled(run.plan.device, True)
            for listener in run.events.fetch_done.listeners:
                listener()
