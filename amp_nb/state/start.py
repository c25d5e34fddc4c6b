"""The state in which a call of a model began, so that the call can be made again from there."""

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.backends.base import Backend
from amp_nb.compat.interrupts import uninterruptible
from amp_nb.compat.modules import buffers_of
from amp_nb.compat.tensors import is_dense, version
from amp_nb.state.random_state import Draws, RandomState
from amp_nb.state.reachable import ATOMS, MAX_WORK, CannotRepeat, reachable
from amp_nb.state.saved_state import SavedState

MAX_COPIED_BYTES = 4 << 20  # the smallest come first; the rest are masks, tables and quantised weights
MAX_WORK_IN_A_STEP = 2000
CACHE_DEPTH = 3  # a key-value cache holds layers, which hold tensors
_STATELESS = frozenset((*ATOMS, bool, Tensor))


@dataclass(frozen=True)
class Effects:
    """What a call of a model has been seen to change. It keeps no module alive."""

    attributes_of: tuple["weakref.ref[nn.Module]", ...] = ()
    buffers_of: tuple["weakref.ref[nn.Module]", ...] = ()
    draws: Draws = Draws.NONE


def _alive(references: Iterable["weakref.ref[nn.Module]"]) -> Iterator[nn.Module]:
    return (module for each in references if (module := each()) is not None)


class Copies:
    """The values of small tensors, such as BatchNorm's statistics. One `cat` copies all those of a dtype."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        room = MAX_COPIED_BYTES
        for tensor in sorted(filter(_can_copy, tensors), key=Tensor.numel):
            if (room := room - tensor.nbytes) >= 0:
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        self._groups = [(group, _joined(group)) for group in groups.values()]

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __iter__(self) -> Iterator[Tensor]:
        return (tensor for group, _ in self._groups for tensor in group)

    def _changed(self, may_wait: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
        """With their earlier values. Unless it `may_wait` for a device, all that are there count as changed."""
        for group, earlier in self._groups:
            is_unread = not (may_wait or earlier.is_cpu)
            if is_unread or not _have_same_bits(_joined(group), earlier):
                for tensor, old in zip(group, earlier.split([each.numel() for each in group]), strict=True):
                    if is_unread or not _have_same_bits(_joined([tensor]), old):
                        yield tensor, old.view(tensor.shape)

    def changes(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._changed()]

    def restore(self) -> None:
        for tensor, earlier in list(self._changed(may_wait=False)):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(earlier)  # through .data, since a graph may have saved the tensor

    def have_been_spoiled(self) -> bool:
        """Whether a value that was finite no longer is."""
        groups = (each for each in self._groups if each[1].is_floating_point())
        return any((earlier.isfinite() & ~_joined(group).isfinite()).any() for group, earlier in groups)


def _can_copy(tensor: Any) -> bool:
    is_plain = (
        type(tensor) is Tensor and is_dense(tensor) and not (tensor.requires_grad or tensor.is_quantized)
    )
    return (
        is_plain
        and tensor.is_contiguous()
        and tensor.numel() > 0
        and tensor.device.type not in ("xla", "meta")
    )


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    """NaN differs from itself."""
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def _joined(group: list[Tensor]) -> Tensor:
    return torch.cat([each if each.dim() == 1 else each.view(-1) for each in group])


_NO_COPIES = Copies(())


class Start:
    """Given no `effects`, it saves all that the call can reach, or raises CannotRepeat.

    Given them, it saves only what they name and the call's arguments, which is quick enough for every step.
    """

    def __init__(
        self,
        backend: Backend,
        model: nn.Module | Sequence[nn.Module],
        arguments: Sequence[Any],
        effects: Effects | None = None,
    ) -> None:
        self._backend, self.is_complete = backend, effects is None
        self._inputs = self._random = None
        self._state: SavedState | None = None
        self._versions: list[tuple[weakref.ref[Tensor], int]] = []
        self.copies = _NO_COPIES
        tensors = arguments
        if not _STATELESS.issuperset(map(type, arguments)):
            objects = [each for each in arguments if type(each) not in _STATELESS]
            self._inputs = SavedState(objects, MAX_WORK_IN_A_STEP if effects else MAX_WORK, CACHE_DEPTH)
            tensors = [*arguments, *self._inputs.tensors]
        for each in tensors:
            if type(each) is Tensor:
                self._versions.append((weakref.ref(each), version(each)))
        if effects is None or effects.attributes_of or effects.buffers_of:
            self._save_model(model, effects)
        for state in (self._inputs, self._state):
            if state is not None and state.outlets:
                raise CannotRepeat(
                    f"it can reach a {type(state.outlets[0]).__name__}, which cannot be put back"
                )
        self._saved_draws = Draws.ALSO_FROM_NUMPY if effects is None else effects.draws
        if self._saved_draws:
            self._random = RandomState.capture(backend, self._saved_draws is Draws.ALSO_FROM_NUMPY)

    def _save_model(self, model: nn.Module | Sequence[nn.Module], effects: Effects | None) -> None:
        if effects is None:
            self._state = SavedState([model], beside=self._inputs)
        elif effects.attributes_of:
            own = [root for each in _alive(effects.attributes_of) for root in _own_state(each)]
            self._state = SavedState(own, MAX_WORK_IN_A_STEP + 50 * len(own), opens_modules=False)
        buffers = (
            x for each in _alive(effects.buffers_of if effects else ()) for x in buffers_of(each).values()
        )
        self.copies = Copies([*buffers, *(self._state.tensors if self._state else ())])

    def _states(self) -> list[SavedState]:
        return [each for each in (self._inputs, self._state) if each is not None]

    def let_go_of_caches(self) -> None:
        """Holding each layer's old keys and values for the length of the call would double them."""
        if self._inputs is not None:
            self._inputs.let_go_of_large_tensors()

    def let_go_of_graphs(self) -> None:
        for state in self._states():
            state.let_go_of_graphs()

    def as_things_are_now(self) -> "Start":
        """Its `restore` undoes this one's."""
        now = copy.copy(self)
        now._inputs, now._state = (each and each.as_things_are_now() for each in (self._inputs, self._state))
        now.copies = Copies(self.copies)
        now._random = self._random and RandomState.capture(self._backend, self._random.numpy is not None)
        return now

    def large_arrays(self) -> list[Any]:
        return [array for state in self._states() for array in state.large_arrays]

    def changes(self) -> list[Any]:
        """The objects and small tensors of the model that are no longer as they were."""
        return [*(self._state.changes() if self._state else ()), *self.copies.changes()]

    def draws(self) -> Draws:
        return Draws.NONE if self._random is None else self._random.draws_since(self._backend)

    def covers(self, changes: Iterable[Any], draws: Draws) -> bool:
        """Whether `restore` would undo these changes."""
        copied = {each.data_ptr() for each in self.copies}

        def is_saved(value: Any) -> bool:
            if isinstance(value, Tensor):
                return _can_copy(value.data) and value.data_ptr() in copied
            return self._state is not None and self._state.knows(value)

        return all(map(is_saved, changes)) and draws <= self._saved_draws

    def effects(self, changes: list[Any], draws: Draws) -> Effects:
        """Finds the modules that those changed objects belong to."""
        changed, seen = set(map(id, changes)), dict[int, Any]()
        attributes: list[weakref.ref[nn.Module]] = []
        buffers: list[weakref.ref[nn.Module]] = []
        for module in self._state.modules if changed and self._state else ():
            reached = reachable(_own_state(module), seen=seen, opens_modules=False)
            if own := changed.intersection(id(each) for each, _ in reached):
                only_buffers = own <= set(map(id, buffers_of(module).values()))
                (buffers if only_buffers else attributes).append(weakref.ref(module))
        return Effects(tuple(attributes), tuple(buffers), draws)

    def refuse_changed_inputs(self) -> None:
        if any((tensor := each()) is not None and version(tensor) != was for each, was in self._versions):
            raise CannotRepeat("the call changed its inputs in place")

    @uninterruptible
    def restore(self) -> None:
        for state in self._states():
            state.restore()
        self.copies.restore()
        if self._random is not None:
            self._random.restore(self._backend)


def _own_state(module: nn.Module) -> list[Any]:
    return [vars(module), type(module)]
