"""Decides when autocast may reuse a weight's 16-bit copy.

With no cache, a layer that is used 50 times keeps 50 copies for backward, and `generate` casts the whole model for
each token. With a stale one, training stops without a sign. So a copy lives for one outermost call, for one unrolled
sequence of them, or for the decoding of one text, and goes as soon as a weight may have changed.
"""

from collections import defaultdict
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat import autograd
from amp_nb.compat.compiler import is_compiled, is_tracing, never_compiled
from amp_nb.compat.patches import Patch, before
from amp_nb.compat.tensors import may_be_a_weight
from amp_nb.core.context import Context, Part
from amp_nb.core.decoding import Text, Weights
from amp_nb.state.containers import tensors_in

_DATA: Patch["WeightCache"] = Patch(Tensor, "data")
_MAX_REMEMBERED_CALLS = 1000


@never_compiled
def _get_data(tensor: Tensor) -> Tensor:
    if (cache := _DATA.owner) is not None and cache.holds_copies and may_be_a_weight(tensor):
        cache.drop()
    return _DATA.original.__get__(tensor)


@never_compiled
def _set_data(tensor: Tensor, values: Tensor) -> None:
    if (cache := _DATA.owner) is not None and cache.holds_copies and tensor.requires_grad:
        cache.drop()
    _DATA.original.__set__(tensor, values)


class _Data(property):
    """`tensor.data`, through which a weight can be changed without a new version.

    It has no `__get__` in Python: torch looks it up on the class, and would crash at a Stop in there.
    """

    def __init__(self) -> None:
        super().__init__(_get_data, _set_data)
        # torch shows these to a mode or a subclass as the function that was called, so they have to be its own.
        vars(self).update(__get__=_DATA.original.__get__, __set__=_DATA.original.__set__)


_DATA.stand_in(_Data())  # type: ignore[arg-type]


class WeightCache(Part):
    patches = (_DATA,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.holds_copies = False
        self._open_on: int | None = None  # the thread, during a call that may cache
        self._dropped_in_call = False
        self._nodes_of_last_call: dict[int, range] = {}  # by module id, since the last backward pass
        self._unrolling: set[int] = set()
        self._texts: defaultdict[int, Text] = defaultdict(Text)  # by module id
        self._decoding: tuple[Weights, torch.dtype] | None = None

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._stop)

    def _stop(self) -> None:
        self._open_on = None  # Stop may have come before a call was closed
        self.drop()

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
            self._end_decoding()
            torch.clear_autocast_cache()
        self._open()
        return autograd.next_node_number()

    def _open(self) -> None:
        self.holds_copies, self._dropped_in_call, self._open_on = True, False, get_ident()
        torch.set_autocast_cache_enabled(True)

    def open_for_decoding(self, module: nn.Module, arguments: tuple[Any, ...]) -> bool:
        """Before an outermost call that builds no graph. Returns whether `close` has to be called."""
        if len(self._texts) > _MAX_REMEMBERED_CALLS:
            self._texts.clear()
        text, dtype = self._texts[id(module)], torch.get_autocast_dtype(self.run.plan.device)
        text.follow(arguments)
        # Each text gets one try: a loop that changes weights between tokens would pay for a walk each time.
        if text.calls == 1 and self._may_decode(module):
            self.drop()
            weights = Weights(module, text.cache(), self.drop)
            if weights.can_be_kept(self.run.backend):
                self._decoding = weights, dtype
                self.run.events.update.listen(self._update)
        elif self._decoding is None or (weights := self._decoding[0]).of_model != id(module):
            return False
        elif not (text.calls and dtype is self._decoding[1] and weights.are_unchanged()):
            self.drop()
        if self._decoding is not None:
            self._open()
        return self._decoding is not None

    def _may_decode(self, module: nn.Module) -> bool:
        """Not if the cell's own block has the cache on, or if a recorded graph would outlive the copies."""
        is_recorded = (
            self.run.plan.request.compile or is_compiled(module) or self.run.backend.busy_capturing()
        )
        return not (is_recorded or torch.is_autocast_cache_enabled() or autograd.under_torch_func())

    def _update(self, optimizer: object) -> None:
        self.drop()  # a fused optimizer changes no version

    def _end_decoding(self) -> None:
        if self._decoding is not None:
            self._decoding = None
            self.run.events.update.discard(self._update)

    def close(self, key: int, first_node: int | None) -> None:
        # Also after a drop: an autocast block around it has since put the flag back as it found it.
        torch.set_autocast_cache_enabled(False)
        self._open_on = None
        if self._dropped_in_call:
            self.drop()
        elif first_node is not None:
            if len(self._nodes_of_last_call) > _MAX_REMEMBERED_CALLS:
                self._nodes_of_last_call.clear()
            self._nodes_of_last_call[key] = range(first_node, autograd.next_node_number())

    @before(torch.autograd.grad_mode.set_grad_enabled, "__init__")
    @before(torch.enable_grad, "__enter__")
    def _grad_mode_becomes(self, block: object, mode: bool = True) -> None:
        """Weights change under no_grad, where torch 2.9 also makes copies that have no history."""
        may_spoil = self._dropped_in_call or bool(mode) == (self._decoding is not None)
        if self.holds_copies and may_spoil and not is_tracing():
            self.drop()

    @never_compiled
    def drop(self) -> None:
        """Forget every copy, and make no more in the current call."""
        self.holds_copies = self._dropped_in_call = self._open_on is not None
        if self._open_on == get_ident():
            torch.set_autocast_cache_enabled(False)
        self._end_decoding()
        self._nodes_of_last_call.clear()
        self._unrolling.clear()
        torch.clear_autocast_cache()
