"""Keeps autocast out of data loading, where it would round coordinates and corrupt pixels."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from amp_nb.compat.kernels import LOADER_FETCH
from amp_nb.compat.patches import instead_of
from amp_nb.core.bystanders import on_older_thread
from amp_nb.core.context import Part
from amp_nb.core.module_calls import PAUSED, THREAD


class Loaders(Part):
    @instead_of(DataLoader, "__iter__")
    @instead_of(*LOADER_FETCH)
    def _paused(self, load: Callable[[Any], Any], loader: Any) -> Any:
        where, run = THREAD.where, self.run
        if where == PAUSED or on_older_thread(run):
            return load(loader)
        suspend = run.plan.autocast and torch.is_autocast_enabled(run.plan.device)
        run.events.fetch()
        mode = run.cell_mode if run.cell_mode is not None and run.cell_mode.suspend() else None
        try:
            THREAD.where = PAUSED
            if suspend:
                torch.set_autocast_enabled(run.plan.device, False)
            result = load(loader)
            if not isinstance(loader, DataLoader):  # but its iterator
                run.events.batch(loader, result)
            return result
        finally:
            THREAD.where = where
            if mode is not None:
                mode.resume()
            if suspend:
                torch.set_autocast_enabled(run.plan.device, True)
            run.events.fetch_done()
