"""`torch.save` when every rank runs the same line: the file is always complete, and its tensors are whole."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from amp_nb.compat.patches import instead_of
from amp_nb.core.context import Context, Part
from amp_nb.distributed.strategy import Strategy
from amp_nb.state.containers import map_tensors


class Saving(Part):
    def __init__(self, run: Context, strategy: Strategy) -> None:
        super().__init__(run)
        self._strategy = strategy

    @instead_of(torch, "save")
    def _save(self, save: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if self._strategy.gathers:
            obj = map_tensors(obj, self._strategy.whole)
        folder = os.path.dirname(os.path.realpath(f)) if isinstance(f, str | os.PathLike) else ""
        if not os.path.isdir(folder) or (os.path.exists(f) and not os.path.isfile(f)):  # a pipe or a device
            return save(obj, f, *args, **kwargs)
        # No rank waits for another, so a save that only some of them reach is fine too.
        with tempfile.TemporaryDirectory(
            prefix=f".rank{dist.get_rank()}-", dir=folder, ignore_cleanup_errors=True
        ) as aside:
            written = os.path.join(aside, os.path.basename(f))
            save(obj, written, *args, **kwargs)
            return os.replace(written, os.path.realpath(f))
