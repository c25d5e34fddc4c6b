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
from torch.compiler import is_dynamo_compiling

from amp_nb.compat.autograd import CHECKPOINT_SET_UP, REENTRANT_CHECKPOINT, RUN_BACKWARD, in_backward
from amp_nb.compat.closures import LABEL_START, is_step_with_closure
from amp_nb.compat.compiler import (
    below_compiled_call,
    count_dispatch_modes,
    is_tracing,
    never_compiled,
    transparent,
)
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.compat.patches import Patch
from amp_nb.session.open_blocks import BLOCK_PATCHES, OPEN_BLOCKS, outside_open_blocks
from amp_nb.session.output import Output
from amp_nb.session.session import ACTIVE
from amp_nb.spec.errors import AmpError

_CALL: Patch["Standby"] = Patch(nn.Module, "__call__")
_BACKWARD: Patch["Standby"] = Patch(*RUN_BACKWARD)
# These come before the model's call. A checkpoint records autocast's state for its second pass, and the run
# has to see the whole of an optimizer step that calls a closure.
_CHECKPOINT: Patch["Standby"] = Patch(*CHECKPOINT_SET_UP)
_REENTRANT: Patch["Standby"] = Patch(*REENTRANT_CHECKPOINT)
_STEP: Patch["Standby"] = Patch(*LABEL_START)


@_CALL.stand_in
@transparent
def module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if not is_dynamo_compiling() and (standby := _CALL.owner) and standby.starts_for(module):
        return nn.Module.__call__(module, *args, **kwargs)
    return _CALL.original(module, *args, **kwargs)


@_BACKWARD.stand_in
@never_compiled
def run_backward(*args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _after_starting(_BACKWARD)(*args, **kwargs)


@_CHECKPOINT.stand_in
@never_compiled
def start_checkpoint(*args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _after_starting(_CHECKPOINT)(*args, **kwargs)


@_REENTRANT.stand_in
@transparent
def start_reentrant_checkpoint(*args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _after_starting(_REENTRANT)(*args, **kwargs)


@_STEP.stand_in
@never_compiled
def start_step(*args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    enter = _after_starting(_STEP) if is_step_with_closure(sys._getframe(1)) else _STEP.original
    return enter(*args, **kwargs)


def _after_starting(patch: Patch["Standby"]) -> Callable[..., Any]:
    """The function to call: the run's own if one starts now, and otherwise the one that was replaced."""
    __tracebackhide__ = True
    started = patch.owner is not None and patch.owner.starts()
    return getattr(patch.target, patch.name) if started else patch.original


class Standby:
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
        if _CALL.owner is None:
            for patch in (_CALL, _BACKWARD, _CHECKPOINT, _REENTRANT, _STEP):
                patch.install(self._patches, self)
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

    @never_compiled
    def starts_for(self, module: nn.Module) -> bool:
        """A module without weights, such as a loss or a transform, is no model."""
        __tracebackhide__ = True
        return self._begin is not None and next(module.parameters(), None) is not None and self.starts()

    def starts(self) -> bool:
        """Start the run now, if that is possible."""
        __tracebackhide__ = True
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
