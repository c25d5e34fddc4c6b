"""Starts a run when a cell first uses a model, so that `%amp on` leaves every other cell as it is.

While it waits, stand-ins lie on the four ways in which a cell can begin to use a model. The first that is reached
takes them all away, starts the run, and repeats its call, which now goes through the run's own stand-in.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from amp_nb.compat.autograd import CHECKPOINT_SET_UP, REENTRANT_CHECKPOINT, RUN_BACKWARD, in_backward
from amp_nb.compat.compiler import (
    below_compiled_call,
    count_dispatch_modes,
    is_tracing,
    never_compiled,
)
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.compat.modules import has_weights
from amp_nb.compat.patches import Patching, instead_of
from amp_nb.compat.training import LABEL_START, is_step_with_closure
from amp_nb.session.open_blocks import BLOCK_PATCHES, OPEN_BLOCKS, outside_open_blocks
from amp_nb.session.output import Output
from amp_nb.session.session import ACTIVE
from amp_nb.spec.errors import AmpError

Function = Callable[..., Any]


class Standby(Patching):
    """Its stand-ins stay in place from one cell to the next: see `kept_in_place` for what changing them costs."""

    def __init__(self) -> None:
        self._patches = ExitStack()
        self._begin: Callable[[], None] | None = None
        self._process = self._thread = 0
        self._older_threads: set[threading.Thread] = set()
        self._obstacle = ""  # why a model ran with no run

    @uninterruptible
    def wait(self, begin: Callable[[], None]) -> None:
        """Call `begin`, which starts the run, if the current cell uses a model."""
        self._begin, self._process, self._thread = begin, os.getpid(), threading.get_ident()
        self._older_threads = set(threading.enumerate())
        if self.patches[0].owner is None:
            self.install_patches(self._patches)
            for block_patch in BLOCK_PATCHES:
                block_patch.install(self._patches, self._is_waiting_here)

    def cell_ended(self) -> None:
        if self._obstacle:
            Output().warn(f"This cell ran as written, because %amp on could not start. {self._obstacle}")
        self._begin, self._older_threads, self._obstacle = None, set(), ""
        OPEN_BLOCKS.clear()

    @uninterruptible
    def leave(self) -> None:
        """Stop waiting, and put torch back as it was."""
        self._begin = None
        self._patches.close()

    def _is_waiting_here(self) -> bool:
        return self._begin is not None and threading.get_ident() == self._thread and not ACTIVE

    @instead_of(nn.Module, "__call__", traceable=True)
    def _call(self, call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (nn.Module.__call__ if self._starts_for(module) else call)(module, *args, **kwargs)

    @instead_of(*RUN_BACKWARD)
    def _backward(self, engine: Function, *args: Any, **kwargs: Any) -> Any:
        return self._after_starting(RUN_BACKWARD, engine)(*args, **kwargs)

    # These come before the model's call. A checkpoint records autocast's state for its second pass, and the run
    # has to see the whole of an optimizer step that calls a closure.
    @instead_of(*CHECKPOINT_SET_UP)
    def _checkpoint(self, set_up: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self._after_starting(CHECKPOINT_SET_UP, set_up)(*args, **kwargs)

    @instead_of(*REENTRANT_CHECKPOINT, traceable=True)
    def _reentrant_checkpoint(self, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self._after_starting(REENTRANT_CHECKPOINT, forward)(*args, **kwargs)

    @instead_of(*LABEL_START)
    def _step(self, enter: Function, *args: Any, **kwargs: Any) -> Any:
        has_closure = is_step_with_closure(sys._getframe(2))
        return (self._after_starting(LABEL_START, enter) if has_closure else enter)(*args, **kwargs)

    @never_compiled
    def _after_starting(self, place: tuple[Any, str], replaced: Function) -> Function:
        """The function to call: the run's own if one starts now."""
        return getattr(*place) if self._starts() else replaced

    @never_compiled
    def _starts_for(self, module: nn.Module) -> bool:
        """A module without weights, such as a loss or a transform, is no model."""
        return self._begin is not None and has_weights(module) and self._starts()

    def _starts(self) -> bool:
        """Start the run now, if that is possible."""
        begin = self._begin
        if begin is None or ACTIVE or not self._is_the_cells_work():
            return False
        if place := self._unsuitable_place():
            self._obstacle = f"Its model ran only {place}. Put %%amp on its first line."
            return False
        self._obstacle = ""
        self.leave()
        try:
            outside_open_blocks(begin)
        except AmpError as error:
            self._obstacle = str(error)
        return True

    def _is_the_cells_work(self) -> bool:
        """Not that of a forked worker, of a tracer, or of a thread from before the cell such as a demo server's."""
        is_older = threading.get_ident() != self._thread and threading.current_thread() in self._older_threads
        return os.getpid() == self._process and not (is_older or is_tracing() or in_backward())

    def _unsuitable_place(self) -> str:
        """Autocast's state belongs to a thread, and a compiled call or a mode would undo a change to it."""
        if threading.get_ident() != self._thread:
            return "on another thread"
        if below_compiled_call():
            return "inside a compiled function"
        return "under a dispatch mode" if OPEN_BLOCKS and count_dispatch_modes() else ""
