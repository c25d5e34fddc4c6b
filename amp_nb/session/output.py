"""Puts a run's frames in front of the user: one updating output in a notebook, one line in a terminal."""

import os
import shutil
import sys
from typing import Any

from amp_nb import views
from amp_nb.backends.host import ipython_shell
from amp_nb.precision.scaling.ranks import is_first_rank
from amp_nb.spec.report import Report


def in_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")


class Output:
    """One place on the screen. Draw from the cell's own thread: Colab drops updates from any other."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._handle: Any = None
        self._line_open = False

    @property
    def _is_ours(self) -> bool:
        return os.getpid() == self._process and is_first_rank()

    def progress(self, frame: Report) -> None:
        if not self._is_ours:
            return
        if in_notebook():
            self._draw(views.summary(frame))
        elif sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            # The cursor goes back to the start, so that the cell's own prints overwrite the line.
            print(f"\r\x1b[K{views.line(frame)[:width]}\r", end="", file=sys.stderr, flush=True)
            self._line_open = True

    def show(self, view: views.View) -> None:
        if not self._is_ours:
            return
        if in_notebook():
            self._draw(view)
            return
        self.clear()
        print(_printable(view.text), flush=True)

    def clear(self) -> None:
        if self._line_open:
            self._line_open = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        if self._is_ours:
            self.clear()
            print(f"amp_nb: {message}", file=sys.stderr, flush=True)

    def _draw(self, view: views.View) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(view.bundle(), raw=True, display_id=True)
        else:
            self._handle.update(view.bundle(), raw=True)


def _printable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
