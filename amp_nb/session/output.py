"""Puts a run's frames in front of the user: one updating output in a notebook, one line in a terminal."""

import os
import shutil
import sys
import time
from typing import TYPE_CHECKING

from amp_nb import views
from amp_nb.backends.host import ipython_shell
from amp_nb.precision.scaling.ranks import is_first_rank
from amp_nb.session.clearing import CLEARS
from amp_nb.spec.report import Report
from amp_nb.views.blocks import View, muted, page, paragraph, stack

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

LOG_SECONDS = 30.0  # between the progress lines of a script whose stderr is a file or a pipe


def in_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")


class Output:
    """One place on the screen. Draw from the cell's own thread: Colab drops updates from any other."""

    def __init__(self, for_script: bool = False) -> None:
        """A script's stdout is its own, so `for_script` sends everything to stderr."""
        self._process = os.getpid()
        self._for_script = for_script
        self._handle: DisplayHandle | None = None
        self._clears_when_drawn = 0
        self._warnings: dict[str, int] = {}  # each with the count of clears when it was printed
        self._line_open = False
        self._next_log = 0.0

    @property
    def _is_ours(self) -> bool:
        return os.getpid() == self._process and is_first_rank()

    def progress(self, frame: Report) -> None:
        if not self._is_ours:
            return
        if in_notebook():
            self._draw(stack(views.summary(frame), timestamp()), anew=CLEARS.may_draw_again)
        elif sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            # The cursor goes back to the start, so that the cell's own prints overwrite the line.
            print(f"\r\x1b[K{views.line(frame)[:width]}\r", end="", file=sys.stderr, flush=True)
            self._line_open = True
        elif self._for_script and frame.steps and time.monotonic() >= self._next_log:
            self._next_log = time.monotonic() + LOG_SECONDS
            print(f"amp_nb: {views.line(frame)}", file=sys.stderr, flush=True)

    def show(self, view: View) -> None:
        if not self._is_ours:
            return
        if in_notebook():
            self._draw(view, anew=True)
            return
        self.clear()
        stream = sys.stderr if self._for_script else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(view.text.encode(encoding, "replace").decode(encoding), file=stream, flush=True)

    def clear(self) -> None:
        if self._line_open:
            self._line_open = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        if not self._is_ours:
            return
        self.clear()
        print(f"amp_nb: {message}", file=sys.stderr, flush=True)
        if in_notebook():
            self._warnings[message] = CLEARS.watch()

    def repeat_erased_warnings(self) -> None:
        """Print again those that the cell's `clear_output` has removed."""
        for message, clears in list(self._warnings.items()):
            if clears != CLEARS.count:
                self.warn(message)

    def _draw(self, view: View, anew: bool) -> None:
        """Update the output. With `anew`, make another if the cell has cleared its outputs since."""
        from IPython.display import display

        clears = CLEARS.watch()
        if self._handle is not None and (clears == self._clears_when_drawn or not anew):
            self._handle.update(view.bundle(), raw=True)
            return
        if self._handle is not None:
            self._handle.update(View().bundle(), raw=True)  # it outlives a clear inside an Output widget
        self._clears_when_drawn = clears
        self._handle = display(view.bundle(), raw=True, display_id=True)


def timestamp() -> View:
    """A page that is reloaded, or whose kernel restarts, keeps its last update of an output for good."""
    now = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    words = f"As of {now}. After a reload or a restart, this view no longer updates."
    return View("", page(paragraph(muted(words)), style="font-size:11px").html)
