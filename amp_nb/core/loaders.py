"""Keeps autocast out of data loading, where it would round coordinates and corrupt pixels."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from amp_nb.compat.kernels import LOADER_FETCH
from amp_nb.compat.patches import instead_of
from amp_nb.core.bystanders import on_older_thread
from amp_nb.core.context import Part
from amp_nb.core.module_calls import PAUSED, THREAD, without_autocast


class Loaders(Part):
    @instead_of(DataLoader, "__iter__")
    @instead_of(*LOADER_FETCH)
    def _paused(self, load: Callable[[Any], Any], loader: Any) -> Any:
        run = self.run
        if THREAD.where == PAUSED or on_older_thread(run):
            return load(loader)
        run.events.fetch()
        mode = run.cell_mode if run.cell_mode is not None and run.cell_mode.suspend() else None
        try:
            return without_autocast(run, PAUSED, self._load, load, loader)
        finally:
            if mode is not None:
                mode.resume()
            run.events.fetch_done()

    def _load(self, load: Callable[[Any], Any], loader: Any) -> Any:
        result = load(loader)
        if not isinstance(loader, DataLoader):  # but its iterator
            self.run.events.batch(loader, result)
        return result
