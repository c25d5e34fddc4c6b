"""Raises a Stop again that landed in a finalizer or a weak reference's callback, where Python ignores any error."""

import sys
from threading import get_ident
from typing import Any

from amp_nb.compat.patches import Patch
from amp_nb.core.context import Part
from amp_nb.core.events import Phase

_IGNORED: Patch["LostStops"] = Patch(sys, "unraisablehook")


@_IGNORED.stand_in
def unraisablehook(unraisable: Any) -> None:
    part = _IGNORED.owner
    if part is not None and unraisable.exc_type is KeyboardInterrupt and get_ident() == part.run.thread:
        part.run.events.forward.listen(part.stop, Phase.SAVE)
    else:
        _IGNORED.original(unraisable)


class LostStops(Part):
    """The next call of a model is stopped instead."""

    patches = (_IGNORED,)

    def stop(self, *_: object) -> None:
        __tracebackhide__ = True
        if get_ident() == self.run.thread:
            self.run.events.forward.discard(self.stop)
            raise KeyboardInterrupt

    def conclude(self, error: BaseException | None) -> None:
        self.run.events.forward.discard(self.stop)
