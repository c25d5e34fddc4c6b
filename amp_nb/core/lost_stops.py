"""Raises a Stop again that landed in a finalizer or a weak reference's callback, where Python ignores any error."""

import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

from amp_nb.compat.patches import instead_of
from amp_nb.core.context import Part
from amp_nb.core.events import Phase


class LostStops(Part):
    """The next call of a model is stopped instead."""

    @instead_of(sys, "unraisablehook")
    def _ignored(self, report: Callable[[Any], None], unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt and get_ident() == self.run.thread:
            self.run.events.forward.listen(self.stop, Phase.SAVE)
        else:
            report(unraisable)

    def stop(self, *_: object) -> None:
        if get_ident() == self.run.thread:
            self.run.events.forward.discard(self.stop)
            raise KeyboardInterrupt

    def conclude(self, error: BaseException | None) -> None:
        self.run.events.forward.discard(self.stop)
