"""Which batches are too small for their activations to matter."""

import math

from amp_nb.state.containers import tensors_in

SMALL = 16 * 2**20  # bytes of activations


def batch_shape(arguments: object) -> tuple[int, ...]:
    """The shape of the first tensor among a call's arguments."""
    first = next((each for each in tensors_in(arguments) if not each.is_nested and each.dim()), None)
    return () if first is None else tuple(first.shape)


class SmallBatches:
    def __init__(self, run: object) -> None:
        self._largest = 0  # in elements

    def learn(self, shape: tuple[int, ...], activations: int) -> None:
        if shape and activations < SMALL:
            self._largest = max(self._largest, math.prod(shape))

    def forget(self) -> None:
        self._largest = 0

    def include(self, arguments: object) -> bool:
        return math.prod(batch_shape(arguments)) <= self._largest
