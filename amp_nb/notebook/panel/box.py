"""The panel as a whole, and the copy of it that a saved notebook keeps."""

import uuid
from dataclasses import replace

import ipywidgets as widgets
from IPython.display import DisplayHandle, display

from amp_nb.notebook.defaults import set_default
from amp_nb.notebook.panel import content
from amp_nb.notebook.panel.history_actions import HistoryActions
from amp_nb.notebook.panel.layout import box, button, parts_of, reveal
from amp_nb.notebook.panel.settings import Settings
from amp_nb.notebook.panel.style import style_sheet
from amp_nb.session.history import STATE
from amp_nb.session.output import in_notebook, timestamp
from amp_nb.spec.environment import is_secret
from amp_nb.spec.options import parse
from amp_nb.spec.report import Comparison
from amp_nb.spec.request import Request
from amp_nb.views import View
from amp_nb.views.blocks import card, page, stack
from amp_nb.views.machine import runtime_line

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
NO_KERNEL = "They need widgets, and the kernel that made them."


class Panel(widgets.VBox):
    """Controls for the kernel's default, above the running cell and the history.

    A saved notebook has no widgets, so a plain HTML copy of the results is displayed below them, and their style
    sheet hides it. A reloaded page takes no more updates to that copy, so it says when it was made.
    """

    def __init__(self) -> None:
        self._name = f"amp-{uuid.uuid4().hex[:12]}"
        self._copy: DisplayHandle | None = None
        self.settings, self._actions = Settings(), HistoryActions()
        self._run, self._history = widgets.HTML(), widgets.HTML().add_class("amp-history")
        self._adopt = button("", "Make the winning settings the default", self._adopt_best)
        no_kernel = widgets.HTML(page(content.way_back(NO_KERNEL)).html).add_class("amp-no-kernel")
        results = [self._run, box([self._adopt], "amp-row"), self._history, self._actions.widget]
        super().__init__([widgets.HTML(style_sheet(self._name)), no_kernel, *self.settings.widgets, *results])
        self.add_class("amp-panel").add_class(self._name)
        self._history.value = page(content.history()).html
        self.show(content.latest_run())

    def show(self, run: View) -> None:
        self._run.value = page(run).html
        self.settings.show_next_run()  # its remarks leave out what this run already says
        self._actions.refresh()
        if content.is_running():
            return
        self._history.value = page(content.history()).html
        best = _best_request()
        if best is not None:
            self._adopt.description = f"Use {best.arguments()} from now on"
        reveal(self._adopt, best is not None and best != STATE.default)
        self._update_copy(NO_KERNEL)

    def close(self, cause: str = "This panel was closed.") -> None:
        if self.comm is not None:
            self._update_copy(cause)
            parts = list(parts_of(self))
            super().close()
            for part in parts:
                part.close()

    def _adopt_best(self) -> None:
        self.settings.attempt(lambda: set_default(_best_request() or STATE.default, STATE.every_cell))

    def _plain_copy(self, cause: str) -> dict[str, str]:
        view = card(content.way_back(cause), _results(), timestamp())
        return View(view.text, f'<div class="{self._name}-copy">{view.html}</div>').bundle()

    def _update_copy(self, cause: str) -> None:
        if self._copy is not None:
            self._copy.update(self._plain_copy(cause), raw=True)

    def _machine(self) -> View:
        return stack(runtime_line(self.settings.runtime), content.choices(self.settings.runtime))

    def _repr_mimebundle_(self, **options: object) -> dict[str, object]:
        """The widgets. A front end without them shows what cannot go out of date."""
        bundle: dict[str, object] = {**card(self._machine()).bundle()}
        if self.comm is not None:
            bundle[WIDGET_MIME_TYPE] = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return bundle

    def _ipython_display_(self, **options: object) -> None:
        if not in_notebook():
            print(self)
            return
        display(self._repr_mimebundle_(), raw=True)
        self._copy = display(self._plain_copy(NO_KERNEL), raw=True, display_id=True)

    def __repr__(self) -> str:
        return stack(self._machine(), content.next_run(STATE.default, self.settings.runtime), _results()).text


def _results() -> View:
    return stack(View() if content.is_running() else content.latest_run(), content.history())


def _best_request() -> Request | None:
    """The settings that won the last compare or tune."""
    if not isinstance(STATE.last, Comparison) or not STATE.last.best:
        return None
    command = parse(STATE.last.best)
    flags = [(name, value) for name, value in command.options.get("env", ()) if not is_secret(name)]
    options = {**command.options, "env": [*STATE.default.env, *flags]}  # the line does not hold the secrets
    return replace(command, options=options).request(Request(quiet=STATE.default.quiet))
