"""The buttons under the history: Save and Clear."""

import base64
import itertools
import sys
from collections import deque
from functools import partial
from pathlib import Path

import ipywidgets as widgets

from amp_nb.notebook.panel import content
from amp_nb.notebook.panel.layout import box, button, parts_of, reveal
from amp_nb.session.history import HISTORY_LENGTH, STATE
from amp_nb.spec.errors import AmpError
from amp_nb.views.blocks import View, muted, page, paragraph

FILE_NAME = "amp_history.json"


class HistoryActions:
    """A click waits for the running cell. So each Clear button knows which runs were on screen beside it."""

    def __init__(self) -> None:
        self._save = button(
            "Save as JSON", "Write every kept run to a file, and offer it for download", self._write
        )
        self._outcome = widgets.HTML()
        self._clear_buttons: deque[widgets.Button] = deque()  # the latest is on screen
        self._latest_run: int | None = None
        self.widget = box([self._save, self._outcome], "amp-row")

    def refresh(self) -> None:
        reveal(self.widget, bool(STATE.history))
        if self._latest_run == STATE.run_count:
            return
        self._latest_run, self._outcome.value = STATE.run_count, ""
        clear = button("Clear", "Forget the finished runs", partial(STATE.clear_history, STATE.run_count))
        self._clear_buttons.append(clear)
        self.widget.children = [self._save, clear, self._outcome]
        self._close_old_buttons(keep=HISTORY_LENGTH + 1)

    def close(self) -> None:
        self._close_old_buttons(keep=1)

    def _close_old_buttons(self, keep: int) -> None:
        while len(self._clear_buttons) > keep:
            old = self._clear_buttons.popleft()
            for part in [*parts_of(old), old]:
                part.close()

    def _write(self) -> None:
        if not STATE.history:
            return
        text = STATE.runs().to_json()
        try:
            path = _write_new_file(text)
        except OSError as error:
            problem = content.problem(AmpError(f"The kernel could not write the file: {error.strerror}."))
            self._outcome.value = page(problem, _download_link(text)).html
            return
        self._outcome.value = page(paragraph(_download_link(text), muted(f"Saved to {path}"))).html
        if colab := sys.modules.get("google.colab"):  # its files vanish with the runtime
            colab.files.download(str(path))


def _download_link(text: str) -> View:
    address = f"data:application/json;base64,{base64.b64encode(text.encode()).decode()}"
    style = "color:inherit;text-decoration:underline"
    return View("", f'<a download="{FILE_NAME}" href="{address}" style="{style}">Download</a>')


def _write_new_file(text: str) -> Path:
    for number in itertools.count(1):
        path = Path.cwd() / (FILE_NAME if number == 1 else f"amp_history_{number}.json")
        if not path.exists():
            break
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path
