"""Decides when autocast may reuse a weight's 16-bit copy.

With no cache, a layer that is used 50 times keeps 50 copies for backward. With a stale one, training stops
without a sign. So a copy lives for one outermost call, or for one unrolled sequence of them.
"""

from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch

from amp_nb.compat import autograd
from amp_nb.compat.compiler import is_tracing, never_compiled, transparent
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Context, Part
from amp_nb.state.containers import tensors_in

_GRAD_MODE: Patch["WeightCache"] = Patch(torch.autograd.grad_mode.set_grad_enabled, "__init__")
_CHECKPOINT: Patch["WeightCache"] = Patch(*autograd.CHECKPOINT_START)
_SAVED_HOOKS: Patch["WeightCache"] = Patch(torch.autograd.graph.saved_tensors_hooks, "__enter__")
_MAX_REMEMBERED_CALLS = 1000


@_GRAD_MODE.stand_in
@transparent
def set_grad_enabled(self: Any, mode: bool) -> None:
    # Weights change under no_grad, and torch 2.9 would also cache a copy that has no history.
    if not mode and not torch.compiler.is_dynamo_compiling():
        cache = _GRAD_MODE.owner
        if cache is not None and cache.holds_copies and not is_tracing():
            cache.drop()
    _GRAD_MODE.original(self, mode)


@_CHECKPOINT.stand_in
@transparent
def start_checkpoint(*args: Any, **kwargs: Any) -> Any:
    # The recomputation must run the same casts as the first pass, so neither may find one cached.
    if not torch.compiler.is_dynamo_compiling() and _CHECKPOINT.owner is not None and not is_tracing():
        _CHECKPOINT.owner.drop()
    return _CHECKPOINT.original(*args, **kwargs)


@_SAVED_HOOKS.stand_in
@transparent
def enter_saved_tensors_hooks(self: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and _SAVED_HOOKS.owner is not None and not is_tracing():
        _SAVED_HOOKS.owner.run.repacks_saved_tensors = True
    return _SAVED_HOOKS.original(self)


class WeightCache(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.holds_copies = False
        self._open_on: int | None = None  # the thread, during a call that may cache
        self._nodes_of_last_call: dict[int, range] = {}  # by module id, since the last backward pass
        self._unrolling: set[int] = set()
        self.patches = (_SAVED_HOOKS, _GRAD_MODE, _CHECKPOINT) if run.plan.autocast else (_SAVED_HOOKS,)

    def install(self, stack: ExitStack) -> None:
        if self.run.plan.autocast:
            stack.callback(self.drop)

    def open(self, key: int, inputs: Any) -> int | None:
        """Before an outermost call that builds a graph. Returns what `close` needs, if it has to be called."""
        if torch.is_autocast_cache_enabled() or autograd.under_torch_func():  # the cell's own block has it on
            return None
        earlier = self._nodes_of_last_call.get(key)
        if earlier is not None and autograd.descends_from(tensors_in(inputs), earlier):
            self._unrolling.add(key)
        elif self._unrolling and key not in self._unrolling:
            return None  # a bystander such as an embedding: it neither reads the cache nor empties it
        else:  # always: another thread's `drop` cannot reach this one's cache
            self._unrolling.clear()
            torch.clear_autocast_cache()
        self.holds_copies, self._open_on = True, get_ident()
        torch.set_autocast_cache_enabled(True)
        return autograd.next_node_number()

    def close(self, key: int, first_node: int) -> None:
        # Also after a drop: an autocast block around it has since put the flag back as it found it.
        torch.set_autocast_cache_enabled(False)
        if self._open_on is None:
            return
        self._open_on = None
        if len(self._nodes_of_last_call) > _MAX_REMEMBERED_CALLS:
            self._nodes_of_last_call.clear()
        self._nodes_of_last_call[key] = range(first_node, autograd.next_node_number())

    @never_compiled
    def drop(self) -> None:
        """Forget every copy, and make no more in the current call."""
        if self._open_on == get_ident():
            self._open_on = None
            torch.set_autocast_cache_enabled(False)
        self.holds_copies = False
        self._nodes_of_last_call.clear()
        self._unrolling.clear()
        torch.clear_autocast_cache()
