"""Lets a run start in the middle of a cell's `with torch.autocast(...)` or `with torch.inference_mode()`.

Such a block saves the thread's autocast state as it is entered, and puts it back as it is left. That would switch
off a run that began inside it. So the open blocks are noted, left, and entered again once the run has started.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from amp_nb.compat.compiler import never_compiled, transparent
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.compat.patches import Patch

Block = AbstractContextManager[object]
Condition = Callable[[], bool]  # the patches' owner: whether a block that is entered now has to be noted
OPEN_BLOCKS: list[Block] = []  # outermost first


@never_compiled
def _note_entry(block: Block, is_wanted: Condition) -> None:
    if is_wanted():
        OPEN_BLOCKS.append(block)


def _patches_for(kind: type) -> tuple[Patch[Condition], Patch[Condition]]:
    entering: Patch[Condition] = Patch(kind, "__enter__")
    leaving: Patch[Condition] = Patch(kind, "__exit__")

    @entering.stand_in
    @transparent
    def enter(self: Block, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and entering.owner is not None:
            _note_entry(self, entering.owner)
        return entering.original(self, *args, **kwargs)

    @leaving.stand_in
    @transparent
    def leave(self: Block, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and OPEN_BLOCKS and OPEN_BLOCKS[-1] is self:
            OPEN_BLOCKS.pop()
            if leaving.owner is None:  # `with` looked this up before the run, which has its own stand-in
                return type(self).__exit__(self, *args, **kwargs)
        return leaving.original(self, *args, **kwargs)

    return entering, leaving


BLOCK_PATCHES = (*_patches_for(torch.autocast), *_patches_for(torch.inference_mode))


@uninterruptible
def outside_open_blocks(begin: Callable[[], None]) -> None:
    """Call `begin` as if it had come before the open blocks."""
    with ExitStack() as afterwards:
        afterwards.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        blocks, OPEN_BLOCKS[:] = list(OPEN_BLOCKS), []
        afterwards.callback(OPEN_BLOCKS.extend, blocks)
        for block in reversed(blocks):
            afterwards.callback(_enter, block)
            block.__exit__(None, None, None)
        begin()


def _enter(block: Block) -> None:
    """Looked up only now, when the run's stand-in is in place."""
    block.__enter__()
