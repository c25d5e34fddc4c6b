"""Where the loop stands in its current DataLoader, for the live view, and how long it has waited for batches."""

import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from amp_nb.compat.loaders import batches_given, batches_in_all
from amp_nb.core.context import Context, Part


class LoaderProgress(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._iterator: Callable[[], Iterator[Any] | None] = lambda: None
        self._asked = self._waited = 0.0
        # A batch's number and arrival. The first step is a slow warm-up.
        self._second = self._latest = (0, 0.0)
        # A loop may draw from two loaders in turn. The first stays the current one while it keeps moving.
        self._was_another = False
        run.events.fetch.listen(self._fetch)
        run.events.batch.listen(self._batch)

    def _fetch(self) -> None:
        self._asked = time.perf_counter()

    def _batch(self, iterator: Iterator[Any], batch: object) -> None:
        now, current = time.perf_counter(), self._iterator()
        self._waited += now - self._asked
        self._was_another = current is not iterator and current is not None and not self._was_another
        if not self._was_another:
            self._latest = batches_given(iterator), now
            if current is not iterator or self._latest[0] <= 2:
                self._iterator, self._second = weakref.ref(iterator), self._latest

    def frame(self) -> dict[str, Any]:
        self.run.details.pop("loader", None)
        (first, since), (position, now), iterator = self._second, self._latest, self._iterator()
        if iterator is not None and position != (total := batches_in_all(iterator)):
            left = (
                (now - since) / (position - first) * (total - position)
                if total and position > first
                else None
            )
            self.run.details["loader"] = {"batch": position, "batches": total, "seconds_left": left}
        return {}

    def report(self) -> dict[str, Any]:
        self.run.details.pop("loader", None)
        if self._waited:
            self.run.details["seconds_loading"] = self._waited
        return {}
