"""Keeps a few panels open, and tells them when the kernel's state changes."""

import threading
import time

from amp_nb.notebook.panel import content
from amp_nb.notebook.panel.box import Panel
from amp_nb.session.history import STATE

MAX_PANELS = 4
FRAME_SECONDS = 0.45  # every second frame of the live view: charts cost more to draw than it does


class _OpenPanels:
    def __init__(self) -> None:
        self._panels: list[Panel] = []
        self._next_frame = 0.0
        # JupyterLab delivers clicks on a thread of their own, even while a cell runs.
        self._lock = threading.RLock()

    def open(self) -> Panel:
        with self._lock:
            new = Panel(on_close=self._forget)
            if len(self._panels) >= MAX_PANELS:
                min(self._panels, key=lambda old: not old.off_screen).close(
                    f"This panel was closed, because at most {MAX_PANELS} stay open."
                )
            self._panels.append(new)
            if self._refresh not in STATE.listeners:
                STATE.listeners.append(self._refresh)
            return new

    def close_all(self) -> None:
        with self._lock:
            for each in list(self._panels):
                each.close("This panel was closed when amp_nb was unloaded or reloaded.")

    def _forget(self, closed: Panel) -> None:
        with self._lock:
            self._panels = [each for each in self._panels if each is not closed]
            if not self._panels and self._refresh in STATE.listeners:
                STATE.listeners.remove(self._refresh)

    def _refresh(self) -> None:
        with self._lock:
            for each in self._panels:
                each.settings.refresh()
            if STATE.shown is not None and STATE.shown.status == "running":
                self._show_frame()
                return
            self._next_frame = 0.0
            latest, history = content.latest_run(), content.history()
            for each in self._panels:
                each.show_run(latest)
                each.show_results(history)

    def _show_frame(self) -> None:
        watched = [each for each in self._panels if not each.off_screen]
        if watched and time.monotonic() >= self._next_frame:
            self._next_frame = time.monotonic() + FRAME_SECONDS
            frame = content.latest_run()
            for each in watched:
                each.show_run(frame)


_OPEN = _OpenPanels()


def panel() -> Panel:
    """A new panel to display. Beyond MAX_PANELS, one that is off screen is closed, or else the oldest."""
    STATE.settled()
    return _OPEN.open()


def close_all() -> None:
    """Close every panel and stop listening to the kernel."""
    _OPEN.close_all()
