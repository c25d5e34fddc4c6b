"""Reads values from the device without making the training loop wait for them."""

from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor

from amp_nb.backends.base import Reading
from amp_nb.core.context import Context


class LateReads:
    """A queue of reads. Each one's callback gets its numbers when they have arrived, in the order asked."""

    def __init__(self, run: Context) -> None:
        self._run = run
        self._pending: deque[tuple[Reading, Callable[[list[float]], object]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def start(self, scalars: Sequence[Tensor], then: Callable[[list[float]], object]) -> None:
        with self._run.working():
            self._pending.append((self._run.backend.read(scalars) if scalars else lambda wait: [], then))

    def collect(self, wait: bool = False) -> None:
        try:
            while self._pending and (values := self._pending[0][0](wait)) is not None:
                self._pending.popleft()[1](values)
        except RuntimeError:  # the device has failed, so the rest will never arrive
            self.clear()
            raise

    def clear(self) -> None:
        self._pending.clear()
