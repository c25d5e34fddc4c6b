"""Puts a dispatch mode on torch's stack while ops are wanted, and takes it off at the first safe moment."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.compiler import (
    MODES_RECOMPILE,
    below_compiled_call,
    graphs_compiled,
    is_compiled_call,
    is_tracing,
    never_compiled,
)
from amp_nb.compat.modes import Observer, OpWatcher, can_switch_modes
from amp_nb.compat.patches import Patching, instead_of
from amp_nb.compat.stack import frames
from amp_nb.core.module_calls import OUTSIDE, THREAD

MAX_TRIES_TO_LEAVE = 1000


class OpWatch(Patching):
    """A mode cannot leave at every moment, so the observer may still be called while ops are not `wanted`."""

    def __init__(self, observer: Observer, cell_filename: str) -> None:
        self.wanted = False
        self._mode = OpWatcher(observer)
        self._cell_filename = cell_filename
        self._thread = 0  # whose stack of modes it uses; 0 while the run is stopped
        self._tries_left = MAX_TRIES_TO_LEAVE
        self._graphs = 0  # that had been compiled as the mode came on

    @property
    def is_on(self) -> bool:
        return self._mode.watching

    def install(self, stack: ExitStack) -> None:
        self._thread = threading.get_ident()
        self.install_patches(stack)
        stack.callback(self._uninstall)

    def _uninstall(self) -> None:
        self._thread = 0
        self._mode.stop()
        if sys.getprofile() == self._try_to_leave:
            sys.setprofile(None)

    @instead_of(torch.inference_mode, "__enter__", "__exit__")
    def _unwatched(self, switch: Callable[..., Any], *args: Any) -> Any:
        """Leaving the block brings back the dispatch keys of its entry, and torch crashes if their mode has gone."""
        if is_tracing():
            return switch(*args)
        wanted = self.wanted
        self.want(False)
        try:
            return switch(*args)
        finally:
            self.want(wanted)

    def want(self, wanted: bool) -> None:
        self.wanted = wanted
        if wanted != self.is_on and can_switch_modes(self._thread):
            self._graphs = graphs_compiled()
            self._mode.start() if wanted else self._mode.stop()

    def has_caused_compiling(self) -> bool:
        """An older torch compiles a function again for every call under a mode."""
        return MODES_RECOMPILE and graphs_compiled() != self._graphs

    def leave_later(self) -> None:
        """For use inside an op or a compiled step, after which a cell may raise no further event."""
        self.wanted = False
        if self.is_on and self._tries_left and threading.get_ident() == self._thread and not sys.getprofile():
            sys.setprofile(self._try_to_leave)

    @never_compiled
    def _try_to_leave(self, frame: FrameType, event: str, argument: Any) -> None:
        """A profile function. It waits for a compiled call to return, or for a line of the cell or of a layer."""
        if self.wanted or not self.is_on or not self._tries_left:
            sys.setprofile(None)
        elif event == "return" and is_compiled_call(frame) and not in_backward():
            if not below_compiled_call(frame.f_back) and THREAD.where == OUTSIDE:
                self._mode.stop()
        elif frame.f_code.co_filename == self._cell_filename or frame.f_code.co_name == "forward":
            self._tries_left -= 1
            if not any(each.f_code.co_name == "__torch_dispatch__" for each in frames()):  # inside an op
                self.want(False)
