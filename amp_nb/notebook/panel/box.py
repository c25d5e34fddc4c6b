"""The panel's widgets, and what their clicks do."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from amp_nb import backends
from amp_nb.notebook.panel import content, fields
from amp_nb.notebook.panel.style import STYLE
from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import parse
from amp_nb.spec.plan import make_plan
from amp_nb.spec.report import Comparison
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.views import History, View
from amp_nb.views.blocks import card, muted, page, paragraph, stack
from amp_nb.views.machine import runtime_line

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


class Panel(widgets.VBox):
    """Controls for the kernel's default, above the running cell and the history."""

    # ipywidgets 7 displays through this method, with no room for an HTML fallback.
    _ipython_display_ = None

    def __init__(self, on_close: Callable[["Panel"], None]) -> None:
        self._on_close = on_close
        self._settings: tuple[Request, Runtime] | None = None
        self._was_on_screen = False
        toggles, values, switches = fields.precision_toggles(), fields.value_fields(), fields.switch_fields()
        self._fields = [toggles, *values, *switches]
        self._header, self._captions, self._next, self._error, self._run, self._history, self._saved = (
            widgets.HTML() for _ in range(7)
        )
        more = widgets.ToggleButton(description="More", tooltip="Further precisions and options")
        options = widgets.VBox(
            [
                _box([field.widget for field in values], "amp-more"),
                _box([field.widget for field in switches], "amp-row", "amp-switches"),
            ]
        )
        _reveal(options, False)
        more.observe(lambda change: _reveal(options, change["new"]), "value")
        self._adopt = _button("", self._adopt_best)
        save, clear = _button("Save as JSON", self._save_history), _button("Clear", STATE.clear_history)
        self._history_actions = _box([save, clear, self._saved], "amp-row")
        settings = [_box([toggles.widget, more], "amp-row"), self._captions, options, self._error, self._next]
        results = [self._run, _box([self._adopt], "amp-row"), self._history, self._history_actions]
        # A count of views, rather than None, asks the front end to keep it up to date.
        super().__init__([self._header, *settings, *results], _view_count=0)
        self.add_class("amp-panel")
        self.observe(self._note_views, "_view_count")
        self.show_settings()
        self.show_run(content.latest_run())
        self.show_results(content.history())
        for field in self._fields:
            field.widget.observe(partial(self._edited, field), "value")

    @property
    def off_screen(self) -> bool:
        """True once its output was cleared or replaced. A panel that is yet to be drawn is not off screen."""
        return self._was_on_screen and not self._view_count

    def show_settings(self) -> None:
        request = STATE.default
        if self._settings and self._settings[0] == request:
            return
        runtime = _runtime_for(request)
        self._settings = request, runtime
        for field in self._fields:
            field.widget.value = field.value_for(request)
        self._header.value = STYLE + page(runtime_line(runtime)).html
        self._captions.value = page(content.captions(runtime)).html
        self._next.value = page(content.next_run(request, runtime)).html
        self._error.value = ""

    def show_run(self, view: View) -> None:
        self._run.value = page(view).html
        if self._settings:  # its remarks leave out what this run already says
            self._next.value = page(content.next_run(*self._settings)).html

    def show_results(self, history: View) -> None:
        self._history.value = page(history).html
        self._saved.value = ""
        _reveal(self._history_actions, bool(STATE.history))
        best = _best_request()
        if best is not None:
            self._adopt.description = f"Use {best.arguments()} from now on"
        _reveal(self._adopt, best is not None and best != STATE.default)

    def close(self) -> None:
        """Close this panel with all its parts, which ipywidgets would otherwise keep for good."""
        if self.comm is not None:
            self._on_close(self)
            parts = list(_parts(self))
            super().close()
            for part in parts:
                part.close()

    def _edited(self, field: fields.Field, change: dict[str, Any]) -> None:
        problem = View()
        # show_settings sets widgets too; only a value that differs from the default is the user's.
        if change["new"] != field.value_for(STATE.default):
            problem = _try_default(lambda: STATE.default.updated(**{field.option: field.read(change["new"])}))
            if not (problem and isinstance(field.widget, widgets.Text)):  # typing stays, to be corrected
                field.widget.value = field.value_for(STATE.default)
        self._error.value = problem.html

    def _adopt_best(self) -> None:
        self._error.value = _try_default(lambda: _best_request() or STATE.default).html

    def _save_history(self) -> None:
        try:
            outcome = muted(f"Saved to {_write_new_file(History(STATE.history).to_json())}")
        except OSError as error:
            outcome = content.problem(AmpError(f"{error}. Write amp_nb.history().to_json() somewhere else."))
        self._saved.value = page(paragraph(outcome)).html

    def _note_views(self, change: dict[str, Any]) -> None:
        self._was_on_screen = True

    def _without_controls(self) -> View:
        runtime = _runtime_for(STATE.default)
        settings = stack(
            runtime_line(runtime), content.choices(runtime), content.next_run(STATE.default, runtime)
        )
        return card(settings, content.latest_run(), content.history())

    def _repr_mimebundle_(self, **options: object) -> dict[str, Any]:
        bundle: dict[str, Any] = self._without_controls().bundle()
        if self.comm is not None:
            bundle[WIDGET_MIME_TYPE] = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return bundle

    def __repr__(self) -> str:
        return self._without_controls().text


def _try_default(build: Callable[[], Request]) -> View:
    """Make a request the default if it can run here; otherwise say why not."""
    try:
        request = build()
        make_plan(request, backends.detect(request.device))
    except AmpError as error:
        return page(content.problem(error))
    STATE.set_default(request)
    return View()


def _runtime_for(request: Request) -> Runtime:
    try:
        return backends.detect(request.device)
    except AmpError:  # the panel is where a default with an absent device gets put right
        return backends.detect()


def _best_request() -> Request | None:
    """The settings that won the last compare or tune."""
    if not isinstance(STATE.last, Comparison) or not STATE.last.best:
        return None
    return parse(STATE.last.best).request(Request(quiet=STATE.default.quiet))


def _write_new_file(text: str) -> Path:
    for number in itertools.count(1):
        path = Path.cwd() / ("amp_history.json" if number == 1 else f"amp_history_{number}.json")
        if not path.exists():
            break
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path


def _box(children: list[Any], *classes: str) -> Any:
    box = widgets.Box(children)
    for name in classes:
        box.add_class(name)
    return box


def _button(description: str, action: Callable[[], None]) -> Any:
    button = widgets.Button(description=description)
    button.on_click(lambda _: action())
    return button


def _reveal(widget: Any, shown: bool) -> None:
    widget.layout.display = None if shown else "none"


def _parts(widget: Any) -> Iterator[Any]:
    """Every widget that this one owns, layouts and styles included."""
    yield from (getattr(widget, name) for name in ("layout", "style") if widget.has_trait(name))
    for child in getattr(widget, "children", ()):
        yield from _parts(child)
        yield child
