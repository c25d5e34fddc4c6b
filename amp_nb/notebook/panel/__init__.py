"""The widget panel. Every open panel shows the kernel's state, so they all stay in step."""

import threading
import time

from amp_nb.notebook.panel import content
from amp_nb.notebook.panel.box import Panel
from amp_nb.session.history import STATE

MAX_PANELS = 4
FRAME_SECONDS = 0.45  # every second frame of the live view: charts cost more to draw than it does

_panels: list[Panel] = []
_next_frame = 0.0
_lock = threading.RLock()  # JupyterLab delivers clicks on a thread of their own, even while a cell runs


def panel() -> Panel:
    """A new panel to display. Beyond MAX_PANELS, the oldest is closed."""
    STATE.settled().on_change = _refresh
    with _lock:
        if len(_panels) >= MAX_PANELS:
            _panels.pop(0).close(f"This panel was closed, because at most {MAX_PANELS} stay open.")
        _panels.append(Panel())
        return _panels[-1]


def close_all() -> None:
    with _lock:
        while _panels:
            _panels.pop().close("This panel was closed when amp_nb was unloaded or reloaded.")


def _refresh() -> None:
    global _next_frame
    with _lock:
        still_open = [each for each in _panels if each.comm is not None]
        for each in still_open:
            each.settings.refresh()
        if not still_open or (content.is_running() and time.monotonic() < _next_frame):
            return
        _next_frame = time.monotonic() + FRAME_SECONDS if content.is_running() else 0.0
        run = content.latest_run()
        for each in still_open:
            each.show(run)
