"""The state in which a call of a block began, for a repeat in the backward pass.

By then the loop may have changed more than the call did, such as a training flag or a hook.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from amp_nb.backends.base import Backend
from amp_nb.compat.modules import (
    buffers_of,
    forward_hooks_of,
    has_global_hooks,
    is_managed_by_fsdp,
    parameters_of,
    state_dictionaries,
)
from amp_nb.compat.tensors import is_dense, version
from amp_nb.compat.writes import WriteLog, memory_of
from amp_nb.state.containers import containers_and_caches, copy_of, tensors_in, without_history
from amp_nb.state.random_state import Draws
from amp_nb.state.reachable import CannotRepeat, is_users
from amp_nb.state.saved_state import SavedState
from amp_nb.state.start import Effects, Start


def kept_as_main_input(tensor: Tensor) -> Tensor:
    """A copy, since code such as `x += block(x)` overwrites it. The others are masks, which all blocks share."""
    if _has_usual_strides(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return without_history(tensor)


class BlockStart(Start):
    """Without the `effects` of an earlier call, it saves all that the block can reach, and watches its writes."""

    def __init__(
        self,
        backend: Backend,
        modules: Sequence[nn.Module],
        arguments: Any,
        main_input: Tensor,
        effects: Effects | None,
    ) -> None:
        if has_global_hooks():
            raise CannotRepeat("a hook for all modules would be called twice")
        inside = [each for module in modules for each in module.modules()]
        own = [each for each in inside if not is_managed_by_fsdp(each)]
        if effects is not None or len(own) < len(inside) or backend.busy_capturing():
            effects = _with_what_may_change(effects or Effects(), inside, own)
        self._main_input, given = main_input, next(tensors_in(arguments))
        leaves: list[Any] = []

        def kept(leaf: Any) -> Any:
            if leaf is given:
                leaf = main_input
            elif isinstance(leaf, Tensor):
                leaf = without_history(leaf)
            leaves.append(leaf)
            return leaf

        # A graph that held a cache itself would never be freed, since the cache holds the graph.
        self._arguments = copy_of(arguments, kept, containers_and_caches)
        super().__init__(backend, modules, leaves, effects)
        self._state = self._state or SavedState()
        self._state.add_contents_of(x for each in own for x in state_dictionaries(each))
        self._log = WriteLog() if self.is_complete else None
        held = [x for each in own for x in (*parameters_of(each).values(), *buffers_of(each).values())]
        copied = set(map(id, self.copies))
        self._uncopied = [
            (weakref.ref(each), version(each), each.dtype, memory_of(each))
            for each in (*held, *leaves)
            if isinstance(each, Tensor) and id(each) not in copied
        ]
        reached = (*self._state.tensors, *tensors_in(leaves)) if self.is_complete else ()
        self._uncopied_memory = {memory_of(each) for each in reached if id(each) not in copied}

    def arguments(self) -> Any:
        """Fresh ones for each repeat."""
        main = self._main_input
        return copy_of(
            self._arguments,
            lambda x: x.clone() if x is main and _has_usual_strides(x) else x,
            containers_and_caches,
        )

    def watching(self) -> AbstractContextManager[object]:
        """It sees writes through `.data`, which change no version."""
        return self._log or nullcontext()

    def obstacle(self) -> str:
        """Why `restore` would not bring back the state that the call began in; empty if it would."""
        was_written = self._log is not None and not self._log.memory.isdisjoint(self._uncopied_memory)
        if was_written or any(_has_changed(each(), *earlier) for each, *earlier in self._uncopied):
            return "it changes a weight, an input or a large buffer in place"
        return ""


def _with_what_may_change(effects: Effects, inside: list[nn.Module], own: list[nn.Module]) -> Effects:
    """A library's module is trusted to change what it did in its first call. The user's code may do anything."""
    users = [each for each in own if forward_hooks_of(each) or is_users(type(each).__module__)]
    return Effects(
        attributes_of=(*effects.attributes_of, *map(weakref.ref, users)),
        buffers_of=(*effects.buffers_of, *(weakref.ref(each) for each in inside if buffers_of(each))),
        draws=Draws.ALSO_FROM_NUMPY if users else max(effects.draws, Draws.SOME),
    )


def _has_changed(tensor: Tensor | None, old_version: Any, dtype: Any, memory: Any) -> bool:
    """Some layers convert their bias in their first call, which does the second pass no harm."""
    if tensor is None:
        return False
    return version(tensor) != old_version or (tensor.dtype is dtype and memory_of(tensor) != memory)


def _has_usual_strides(tensor: Tensor) -> bool:
    """Whether a clone has the same strides, and so goes through the same kernels."""
    if type(tensor) is not Tensor or not is_dense(tensor):
        return False
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
