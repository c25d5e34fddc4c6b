"""Takes times inside a step without waiting for the device."""

import time
from typing import Any, NamedTuple

from amp_nb.backends.base import Backend
from amp_nb.backends.cuda import CudaBackend


class Moment(NamedTuple):
    mark: Any  # as Backend.mark gives it: when the device got here
    host: float  # when Python got here


class Clock:
    """The device's own time where it has events that keep time, and otherwise the host's."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.has_events = isinstance(backend, CudaBackend)

    def now(self) -> Moment:
        host = time.perf_counter()
        return Moment(self._backend.mark() if self.has_events else host, host)

    def seconds_between(self, earlier: Any, later: Any) -> float | None:
        """None if either mark could not be taken. The device must have reached both."""
        return None if earlier is None or later is None else self._backend.seconds_between(earlier, later)
