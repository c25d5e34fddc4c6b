"""Starts a run when a cell first uses a model, so that `%amp on` leaves every other cell as it is."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from amp_nb.compat.autograd import CHECKPOINT_START, RUN_BACKWARD, in_backward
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
from amp_nb.session.output import Output
from amp_nb.session.session import ACTIVE
from amp_nb.spec.errors import AmpError

Block = AbstractContextManager[object]
_OPEN_BLOCKS: list[Block] = []  # entered on the cell's thread before its run started, outermost first

# What starts the run. A closure and a checkpoint start it before they call the model, because the run has to
# see the whole optimizer step, and a checkpoint records autocast's state for its second pass.
_CALL: Patch["Standby"] = Patch(nn.Module, "__call__")
_BACKWARD: Patch["Standby"] = Patch(*RUN_BACKWARD)
_CHECKPOINT: Patch["Standby"] = Patch(*CHECKPOINT_START)
_LABEL: Patch["Standby"] = Patch(*LABEL_START)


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


@_LABEL.stand_in
@never_compiled
def open_label(*args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    enter = _after_starting(_LABEL) if is_step_with_closure(sys._getframe(1)) else _LABEL.original
    return enter(*args, **kwargs)


def _after_starting(patch: Patch["Standby"]) -> Callable[..., Any]:
    """The function to call: the run's own if one starts now, and otherwise the one that was replaced."""
    __tracebackhide__ = True
    started = patch.owner is not None and patch.owner.starts()
    return getattr(patch.target, patch.name) if started else patch.original


def _block_patches(kind: type) -> tuple[Patch["Standby"], Patch["Standby"]]:
    """Keep track of the open blocks of this kind, which save the thread's autocast state and later restore it."""
    entering: Patch[Standby] = Patch(kind, "__enter__")
    leaving: Patch[Standby] = Patch(kind, "__exit__")

    @entering.stand_in
    @transparent
    def enter(self: Block, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (standby := entering.owner):
            standby.note_entry(self)
        return entering.original(self, *args, **kwargs)

    @leaving.stand_in
    @transparent
    def leave(self: Block, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and _OPEN_BLOCKS and _OPEN_BLOCKS[-1] is self:
            _OPEN_BLOCKS.pop()
            if leaving.owner is None:  # `with` looked this up before the run, which has its own stand-in
                return type(self).__exit__(self, *args, **kwargs)
        return leaving.original(self, *args, **kwargs)

    return entering, leaving


_PATCHES = (
    *(_CALL, _BACKWARD, _CHECKPOINT, _LABEL),
    *_block_patches(torch.autocast),
    *_block_patches(torch.inference_mode),
)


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
            for patch in _PATCHES:
                patch.install(self._patches, self)

    def cell_ended(self) -> None:
        if self._obstacle:
            Output().warn(f"This cell ran as written, because %amp on could not start. {self._obstacle}")
        self._begin, self._older_threads, self._obstacle = None, set(), ""
        _OPEN_BLOCKS.clear()

    @uninterruptible
    def leave(self) -> None:
        """Stop waiting, and put torch back as it was."""
        self._begin = None
        self._patches.close()

    @never_compiled
    def note_entry(self, block: Block) -> None:
        if self._begin is not None and threading.get_ident() == self._thread and not ACTIVE:
            _OPEN_BLOCKS.append(block)

    @never_compiled
    def starts_for(self, module: nn.Module) -> bool:
        """A module without weights, such as a loss or a transform, is no model."""
        __tracebackhide__ = True
        return self._begin is not None and next(module.parameters(), None) is not None and self.starts()

    def starts(self) -> bool:
        """Start the run now, if that is possible."""
        __tracebackhide__ = True
        begin = self._begin
        if begin is None or ACTIVE or os.getpid() != self._process or is_tracing() or in_backward():
            return False
        if threading.get_ident() != self._thread and threading.current_thread() in self._older_threads:
            return False  # a demo server, for one, is no part of the cell
        if place := self._unsuitable_place():
            self._obstacle = f"Its model ran only {place}. Put %%amp on its first line."
            return False
        self._obstacle = ""
        self.leave()
        try:
            _outside_open_blocks(begin)
        except AmpError as error:
            self._obstacle = str(error)
        return True

    def _unsuitable_place(self) -> str:
        """Autocast's state belongs to a thread, and a compiled call or a mode would undo a change to it."""
        if threading.get_ident() != self._thread:
            return "on another thread"
        if below_compiled_call():
            return "inside a compiled function"
        return "under a dispatch mode" if _OPEN_BLOCKS and count_dispatch_modes() else ""


@uninterruptible
def _outside_open_blocks(begin: Callable[[], None]) -> None:
    """Leave the cell's open blocks and enter them again, as if the run had been there before them."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        blocks, _OPEN_BLOCKS[:] = list(_OPEN_BLOCKS), []
        stack.callback(_OPEN_BLOCKS.extend, blocks)
        for block in reversed(blocks):
            stack.callback(_enter, block)
            block.__exit__(None, None, None)
        begin()


def _enter(block: Block) -> None:
    """Looked up only now, when the run's stand-in is in place."""
    block.__enter__()
