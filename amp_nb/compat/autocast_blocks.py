"""Counts the open `torch.autocast` blocks. While torch believes that one is open, it never empties its weight cache."""

from operator import methodcaller

import torch

_UP_AND_DOWN = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
_call = methodcaller("__call__")


def own_autocast_blocks() -> int:
    """How many blocks are open on this thread. amp_nb sets the flags without one."""
    # torch tells the count only by changing it. With no Python between the two calls, Stop cannot part them.
    return min(map(_call, _UP_AND_DOWN))


def close_autocast_blocks(down_to: int) -> None:
    """For blocks that Stop caught as they were starting or ending."""
    for _ in range(own_autocast_blocks() - down_to):
        torch.autocast_decrement_nesting()
