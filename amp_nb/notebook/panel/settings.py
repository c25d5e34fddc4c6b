"""The upper half of the panel: the controls for the kernel's default."""

from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets

from amp_nb import backends
from amp_nb.notebook.defaults import change_default, set_default
from amp_nb.notebook.panel import content
from amp_nb.notebook.panel.choice import Choice
from amp_nb.notebook.panel.fields import Field, grouped_fields
from amp_nb.notebook.panel.layout import box
from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import Command
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.views.blocks import heading, page
from amp_nb.views.machine import runtime_line

MARKED_CELLS, EVERY_CELL = "%%amp cells", "every cell"
_COVERAGE = {
    MARKED_CELLS: "Only cells that start with %%amp",
    EVERY_CELL: "Every cell that runs a model, as %amp on does",
}


class Settings:
    """A control shows only what is in effect: a value that is refused springs back, with the reason below it."""

    def __init__(self) -> None:
        self._shown: tuple[Request, bool] | None = None
        self.runtime = _runtime_for(STATE.default)
        self._precision = Choice(content.TOGGLES, lambda name: self.attempt(partial(_set, "precision", name)))
        self._coverage = Choice(_COVERAGE, lambda name: self.attempt(partial(_cover, name)))
        self._header, self._captions, self._error, self._next = (widgets.HTML() for _ in range(4))
        groups = grouped_fields()
        self._fields = [field for fields in groups.values() for field in fields]
        options = box([_group(title, fields) for title, fields in groups.items()], "amp-more")
        more = widgets.ToggleButton(description="More", tooltip="Further precisions and options")
        toggles = box([self._precision, self._captions], "amp-toggles")
        controls = [toggles, self._coverage.add_class("amp-coverage"), more.add_class("amp-opens-more")]
        waiting = widgets.HTML(page(content.waiting()).html).add_class("amp-waiting")
        self.widgets = [
            *(self._header, box(controls, "amp-row", "amp-controls")),
            *(waiting, self._error, options, self._next),
        ]
        self.refresh()
        for field in self._fields:
            field.control.observe(partial(self._edited, field), "value")

    def refresh(self) -> None:
        """Follow the kernel's default."""
        if self._shown != (STATE.default, STATE.every_cell):
            self._shown = STATE.default, STATE.every_cell
            self.runtime = _runtime_for(STATE.default)
            self._header.value = page(runtime_line(self.runtime)).html
            self._captions.value = page(content.captions(self.runtime)).html
            self._show_controls()
            self.show_next_run()
        # Leaving a text field applies it, so the reason that it was refused has to outlast the next click.
        self._error.value = ""
        for field in self._fields:
            if content.is_running() or not isinstance(field.control, widgets.Text):
                field.error.value = ""

    def show_next_run(self) -> None:
        self._next.value = page(content.next_run(STATE.default, self.runtime)).html

    def attempt(self, change: Callable[[], object], error: widgets.HTML | None = None) -> None:
        """If the change is refused, say why in `error`, or else under the toggles."""
        error = error or self._error
        try:
            change()
            error.value = ""
        except AmpError as refusal:
            error.value = page(content.problem(refusal)).html
            self._show_controls()

    def _show_controls(self) -> None:
        self._precision.show(STATE.default.precision)
        self._coverage.show(EVERY_CELL if STATE.every_cell else MARKED_CELLS)
        for field in self._fields:
            field.show(STATE.default)

    def _edited(self, field: Field, change: Mapping[str, object]) -> None:
        if change["new"] != field.value_for(STATE.default):  # otherwise it was `_show_controls` that set it
            self.attempt(lambda: _set(field.option, field.read()), field.error)
            field.show(STATE.default)


def _set(option: str, value: object) -> None:
    set_default(STATE.default.updated(**{option: value}), STATE.every_cell)


def _cover(cells: str) -> None:
    if cells == EVERY_CELL:
        change_default(Command(every_cell=True))
    elif STATE.every_cell:
        STATE.set_default(STATE.default, every_cell=False)


def _group(title: str, fields: list[Field]) -> widgets.Box:
    label = widgets.HTML(page(heading(title)).html).add_class("amp-title")
    return box([label, *(field.widget for field in fields)], "amp-group")


def _runtime_for(request: Request) -> Runtime:
    try:
        return backends.detect(request.device)
    except AmpError:  # the panel must open even if the default names a device that is absent
        return backends.detect()
