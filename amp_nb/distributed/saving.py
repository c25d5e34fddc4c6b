"""`torch.save` when every rank runs the same line: the file is always complete, and its tensors are whole."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from amp_nb.compat.patches import Patch
from amp_nb.core.context import Context, Part
from amp_nb.distributed.strategy import Strategy
from amp_nb.state.containers import map_tensors

_SAVE: Patch["Saving"] = Patch(torch, "save")


@_SAVE.stand_in
def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    if _SAVE.owner is None:
        return _SAVE.original(obj, f, *args, **kwargs)
    if _SAVE.owner.strategy.gathers:
        obj = map_tensors(obj, _SAVE.owner.strategy.whole)
    if not isinstance(f, str | os.PathLike) or not os.path.isdir(
        folder := os.path.dirname(os.path.realpath(f))
    ):
        return _SAVE.original(obj, f, *args, **kwargs)
    if os.path.exists(f) and not os.path.isfile(f):  # a pipe or a device
        return _SAVE.original(obj, f, *args, **kwargs)
    # No rank waits for another, so a save that only some of them reach is fine too.
    aside = tempfile.mkdtemp(prefix=f".rank{dist.get_rank()}-", dir=folder)
    try:
        written = os.path.join(aside, os.path.basename(f))
        _SAVE.original(obj, written, *args, **kwargs)
        os.replace(written, os.path.realpath(f))
    finally:
        shutil.rmtree(aside, ignore_errors=True)


class Saving(Part):
    def __init__(self, run: Context, strategy: Strategy) -> None:
        super().__init__(run)
        self.strategy = strategy

    def install(self, stack: ExitStack) -> None:
        _SAVE.install(stack, self)
