"""Keeps autocast out of a library's data preparation when the cell calls it outside any module or loader."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

from torch.compiler import is_dynamo_compiling

from amp_nb.engine.autocast import autocast_flags
from amp_nb.engine.calls import OUTSIDE, THREAD
from amp_nb.engine.context import Context, Part
from amp_nb.engine.settings import set_attribute
from amp_nb.internals.compiler import transparent
from amp_nb.internals.libraries import preparing_functions


@functools.lru_cache(maxsize=256)
def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    @transparent
    def prepare(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling() or Preparation.device is None or THREAD.where != OUTSIDE:
            return function(*args, **kwargs)
        with autocast_flags(Preparation.device, False):
            return function(*args, **kwargs)

    prepare.__dict__["__prepare_scriptable__"] = lambda: function
    return prepare


class Preparation(Part):
    device: ClassVar[str | None] = None  # of the run that is active

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._patches = ExitStack()
        self._covered: set[tuple[Any, str]] = set()
        self._modules_seen = 0
        # The cell itself may import the library.
        run.events.op.append(self._cover_new_imports)
        run.events.model.append(self._cover_new_imports)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._patches.close)
        set_attribute(stack, Preparation, "device", self.run.plan.device)
        self._covered, self._modules_seen = set(), 0
        self._cover_new_imports()

    def _cover_new_imports(self, *_: Any) -> None:
        if len(sys.modules) == self._modules_seen or Preparation.device is None:
            return
        self._modules_seen = len(sys.modules)
        for owner, name in set(preparing_functions()) - self._covered:
            self._covered.add((owner, name))
            set_attribute(self._patches, owner, name, _without_autocast(getattr(owner, name)))
