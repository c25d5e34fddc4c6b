"""The buttons under the history: Save and Clear."""

import base64
import itertools
import sys
from pathlib import Path

import ipywidgets as widgets

from amp_nb.notebook.panel import content
from amp_nb.notebook.panel.layout import box, button, reveal
from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.views.blocks import View, muted, page, paragraph
from amp_nb.views.units import counted

FILE_NAME = "amp_history.json"


class HistoryActions:
    def __init__(self) -> None:
        self._save = button("Save as JSON", "Write every kept run to a file, to download", self._write)
        self._clear = button("Clear", "Forget the finished runs", STATE.clear_history)
        self._outcome = widgets.HTML()
        self.widget = box([self._save, self._clear, self._outcome], "amp-row")

    def refresh(self) -> None:
        reveal(self._save, bool(STATE.history))
        reveal(self._clear, bool(STATE.history))
        # The click could wait for the running cell, and would then forget that run too.
        self._clear.disabled = content.is_running()

    def _write(self) -> None:
        text = STATE.runs().to_json()
        try:
            path = _write_new_file(text)
        except OSError as error:
            problem = content.problem(AmpError(f"The kernel could not write the file: {error.strerror}."))
            self._outcome.value = page(problem, _download_link(text)).html
            return
        saved = muted(f"Saved {counted(len(STATE.history), 'run')} to {path}")
        self._outcome.value = page(paragraph(_download_link(text), saved)).html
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
