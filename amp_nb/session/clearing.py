"""Notices when a cell calls `clear_output`, after which an update to an earlier output shows nothing."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from amp_nb.backends.host import ipython_shell


class Clears:
    """Stands in front of the shell's display publisher, from `watch()` until the cell ends."""

    def __init__(self) -> None:
        self.count = 0
        # False while a clear waits for the next output: drawing would then erase the cell's plot too early.
        # Also false after a clear inside a widget, which has left the earlier output where it was.
        self.may_draw_again = True
        self._cleared_a_widget = False
        self._undo: ExitStack | None = None

    def watch(self) -> int:
        """Start counting, and give the count so far."""
        if self._undo is None:
            shell, self._undo = ipython_shell(), ExitStack()
            self._undo.callback(shell.events.unregister, "post_run_cell", self._cell_ended)
            shell.events.register("post_run_cell", self._cell_ended)
            self._notice(self._undo, shell.display_pub, "clear_output", self._cleared)
            self._notice(self._undo, shell.display_pub, "publish", self._published)
        return self.count

    def _notice(self, undo: ExitStack, publisher: object, name: str, note: Callable[..., None]) -> None:
        method = getattr(publisher, name)

        def noticed(*args: Any, **kwargs: Any) -> Any:
            note(*args, **kwargs)
            return method(*args, **kwargs)

        undo.enter_context(mock.patch.object(publisher, name, noticed))

    def _cleared(self, wait: bool = False, *_: object, **__: object) -> None:
        self.count += 1
        self._cleared_a_widget = _a_widget_captures_output()
        self.may_draw_again = not wait and not self._cleared_a_widget

    def _published(self, *_: object, update: bool = False, **__: object) -> None:
        self.may_draw_again |= not update and not self._cleared_a_widget

    def _cell_ended(self, result: object) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()


def _a_widget_captures_output() -> bool:
    """Whether this is inside `with output:`, where `output` is an ipywidgets Output."""
    module = sys.modules.get("ipywidgets.widgets.widget")
    if module is None:
        return False
    instances = module._instances if hasattr(module, "_instances") else module.Widget.widgets
    return any(getattr(each, "msg_id", "") for each in list(instances.values()))


CLEARS = Clears()
