"""The time that a comparison may take. Compiling does not count: on a TPU it alone takes minutes."""

import time
from collections.abc import Callable

from amp_nb.compat.compiler import graphs_compiled

# A loop that compiles in every step must still end, so only this many stretches of each trial are free.
FREE_COMPILES = 8


def compile_counter(device: str) -> Callable[[], int]:
    if device != "xla":
        return graphs_compiled
    from amp_nb.backends.xla import torch_xla_api  # it imports torch_xla

    return torch_xla_api.compiles


class Budget:
    def __init__(
        self, seconds: float, compiles: Callable[[], int], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.seconds = seconds
        self._compiles, self._clock = compiles, clock
        self._spent, self._free = 0.0, FREE_COMPILES
        self._last = clock(), compiles()

    def start_trial(self) -> None:
        self.spent()
        self._free = FREE_COMPILES

    def spent(self) -> float:
        """The time since the last call is left out if something compiled in it, so call this at every step."""
        then, compiled = self._last
        self._last = self._clock(), self._compiles()
        if self._last[1] != compiled and self._free:
            self._free -= 1
        else:
            self._spent += self._last[0] - then
        return self._spent
