"""The panel as a whole, and the copy of it that a saved notebook keeps."""

import uuid
from collections.abc import Callable
from dataclasses import replace

import ipywidgets as widgets
from IPython.display import DisplayHandle, display

from amp_nb.notebook.panel import content
from amp_nb.notebook.panel.history_actions import HistoryActions
from amp_nb.notebook.panel.layout import box, button, parts_of, reveal
from amp_nb.notebook.panel.settings import Settings
from amp_nb.notebook.panel.style import style_sheet
from amp_nb.session.history import STATE
from amp_nb.session.output import in_notebook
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

    Widgets die with their kernel. So a plain HTML copy is displayed below them and kept up to date. The
    widgets' own style sheet hides it, for as long as they are on the page and connected.
    """

    def __init__(self, on_close: Callable[["Panel"], None]) -> None:
        self._on_close = on_close
        self._was_on_screen = False
        self._name = f"amp-{uuid.uuid4().hex[:12]}"
        self._copy: DisplayHandle | None = None
        self._copied = View()
        self.settings, self._actions = Settings(), HistoryActions()
        self._run, self._history = widgets.HTML(), widgets.HTML()
        self._adopt = button("", "Make the winning settings the default", self._adopt_best)
        results = [self._run, box([self._adopt], "amp-row"), self._history, self._actions.widget]
        # A count of views, rather than None, asks the front end to keep it up to date.
        super().__init__(
            [widgets.HTML(style_sheet(self._name)), *self.settings.widgets, *results], _view_count=0
        )
        self.add_class("amp-panel").add_class(self._name)
        self.observe(self._note_views, "_view_count")
        self.show_run(content.latest_run())
        self.show_results(content.history())

    @property
    def off_screen(self) -> bool:
        """True once its output was cleared or replaced. A panel that is yet to be drawn is not off screen."""
        return self._was_on_screen and not self._view_count

    def show_run(self, view: View) -> None:
        self._run.value = page(view).html
        self.settings.show_next_run()  # its remarks leave out what this run already says

    def show_results(self, history: View) -> None:
        self._history.value = page(history).html
        self._actions.refresh()
        best = _best_request()
        if best is not None:
            self._adopt.description = f"Use {best.arguments()} from now on"
        reveal(self._adopt, best is not None and best != STATE.default)
        self._update_copy(NO_KERNEL)

    def close(self, cause: str = "This panel was closed.") -> None:
        if self.comm is not None:
            self._on_close(self)
            self._update_copy(cause)
            self._actions.close()
            parts = list(parts_of(self))
            super().close()
            for part in parts:
                part.close()

    def _adopt_best(self) -> None:
        self.settings.change(lambda: _best_request() or STATE.default)

    def _note_views(self, change: object) -> None:
        self._was_on_screen = True

    def _machine(self) -> View:
        return stack(runtime_line(self.settings.runtime), content.choices(self.settings.runtime))

    def _state(self) -> View:
        is_running = STATE.shown is not None and STATE.shown.status == "running"
        latest = View() if is_running else content.latest_run()
        return stack(content.next_run(STATE.default, self.settings.runtime), latest, content.history())

    def _plain_copy(self, cause: str) -> View:
        view = card(content.way_back(cause), self._state())
        return View(view.text, f'<div class="{self._name}-copy">{view.html}</div>')

    def _update_copy(self, cause: str) -> None:
        if (
            self._copy is not None
            and not self.off_screen
            and (view := self._plain_copy(cause)) != self._copied
        ):
            self._copied = view
            self._copy.update(view.bundle(), raw=True)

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
        self._copied = self._plain_copy(NO_KERNEL)
        self._copy = display(self._copied.bundle(), raw=True, display_id=True)

    def __repr__(self) -> str:
        return stack(self._machine(), self._state()).text


def _best_request() -> Request | None:
    """The settings that won the last compare or tune."""
    if not isinstance(STATE.last, Comparison) or not STATE.last.best:
        return None
    command = parse(STATE.last.best)
    flags = [(name, value) for name, value in command.options.get("env", ()) if not is_secret(name)]
    options = {**command.options, "env": [*STATE.default.env, *flags]}  # the line does not hold the secrets
    return replace(command, options=options).request(Request(quiet=STATE.default.quiet))
