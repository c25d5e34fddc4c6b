"""Remembers whose gradients were lost to an overflow, until the step that would have used them."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from amp_nb.compat.autograd import version
from amp_nb.state.optimizer_state import weights_of


def _state(leaf: Tensor) -> tuple[int, int] | None:
    return None if leaf.grad is None else (id(leaf.grad), version(leaf.grad))


class SpoiledLeaves:
    def __init__(self) -> None:
        self._leaves: dict[int, tuple[Tensor, tuple[int, int] | None]] = {}
        self._stepped: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._leaves)

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._leaves.update({id(tensor): (tensor, _state(tensor)) for tensor in tensors if tensor.is_leaf})

    def before_pass(self) -> None:
        """A leaf starts afresh once its step was skipped or its gradient was reset."""
        self._leaves = {
            key: (leaf, state)
            for key, (leaf, state) in self._leaves.items()
            if key not in self._stepped and state is not None and state == _state(leaf)
        }
        self._stepped.clear()

    def after_pass(self) -> None:
        self.add([leaf for leaf, _ in self._leaves.values()])

    def used_by(self, optimizer: Optimizer) -> bool:
        weights = weights_of(optimizer)
        found = {id(weight) for weight in weights if id(weight) in self._leaves and weight.grad is not None}
        self._stepped |= found
        return bool(found)
