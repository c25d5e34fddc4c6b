"""Remembers whose gradients were lost to an overflow, until the step that would have used them."""

import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from amp_nb.compat.tensors import version
from amp_nb.state.optimizer_state import weights_of


def gradient_state(leaf: Tensor) -> tuple[int, int] | None:
    return None if leaf.grad is None else (id(leaf.grad), version(leaf.grad))


class SpoiledLeaves:
    """It holds the leaves weakly, so that `del model` frees them."""

    def __init__(self) -> None:
        self._leaves: dict[int, tuple[weakref.ref[Tensor], tuple[int, int] | None]] = {}
        self._stepped: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._leaves or self._stepped)

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._leaves.update(
            {id(each): (weakref.ref(each), gradient_state(each)) for each in tensors if each.is_leaf}
        )

    def before_pass(self) -> None:
        """A leaf starts afresh once its step was skipped or its gradient was reset."""
        self._leaves = {
            key: (ref, state)
            for key, (ref, state) in self._leaves.items()
            if state is not None and (leaf := ref()) is not None and state == gradient_state(leaf)
        }
        self._stepped.clear()

    def after_pass(self) -> None:
        self.add([leaf for ref, _ in self._leaves.values() if (leaf := ref()) is not None])

    def used_by(self, optimizer: Optimizer) -> bool:
        found = {id(each) for each in weights_of(optimizer) if self._holds(each) and each.grad is not None}
        self._stepped |= found
        for key in found:  # torch.utils.swap_tensors refuses a tensor that has a weak reference
            self._leaves.pop(key, None)
        return bool(found)

    def _holds(self, weight: Tensor) -> bool:
        key = id(weight)
        return key in self._stepped or (key in self._leaves and self._leaves[key][0]() is weight)
