"""Where the loop stands in its current DataLoader, and how long the rest will take, for the live view."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from amp_nb.compat.loaders import batches_given, batches_in_all, nominal_batch_size
from amp_nb.core.context import Context, Part

MAX_SIGHTINGS = 40  # one for each frame, so the pace is that of the last ten seconds or so


class LoaderProgress(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._iterator: Callable[[], Iterator[Any] | None] = lambda: None
        self._position, self._arrival = 0, 0.0  # of its last batch
        self._sightings: deque[tuple[int, float]] = deque(maxlen=MAX_SIGHTINGS)
        # A loop may draw from two loaders in turn. The first stays the current one while it keeps moving.
        self._others_in_a_row = 0
        run.events.batch.listen(self._batch)

    def _batch(self, iterator: Iterator[Any], batch: object) -> None:
        current, position = self._iterator(), batches_given(iterator)
        if current is not iterator and current is not None and self._others_in_a_row < 1:
            self._others_in_a_row += 1
            return
        self._others_in_a_row, self._arrival = 0, time.perf_counter()
        if current is not iterator or position <= self._position:
            self._iterator = weakref.ref(iterator)
            self._sightings.clear()
            self._sightings.append((position, self._arrival))
        self._position = position

    def frame(self) -> dict[str, Any]:
        self.run.details.pop("loader", None)
        iterator = self._iterator()
        if iterator is None:
            return {}
        position, total = self._position, batches_in_all(iterator)
        if position > self._sightings[-1][0]:
            self._sightings.append((position, self._arrival))
        # The first batch is left out as soon as there is more to go by: its step is the slow warm-up.
        first, since = self._sightings[1 if len(self._sightings) > 2 else 0]
        pace = (self._arrival - since) / (position - first) if position > first else None
        size = nominal_batch_size(iterator)
        if total is None or position < total:
            self.run.details["loader"] = {
                "batch": position,
                "batches": total,
                "seconds_left": pace * (total - position) if pace and total else None,
                "samples_per_second": size / pace if pace and size else None,
            }
        return {}

    def report(self) -> dict[str, Any]:
        self.run.details.pop("loader", None)
        return {}
