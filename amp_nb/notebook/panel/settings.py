"""The upper half of the panel: the controls for the kernel's default."""

from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets

from amp_nb import backends
from amp_nb.notebook.defaults import checked
from amp_nb.notebook.panel import content
from amp_nb.notebook.panel.choice import Choice
from amp_nb.notebook.panel.fields import Field, grouped_fields
from amp_nb.notebook.panel.layout import box, reveal
from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime
from amp_nb.views import View
from amp_nb.views.blocks import heading, page
from amp_nb.views.machine import runtime_line

_PRECISIONS = {
    "auto": "The precision that suits this device",
    "fp32": "No mixed precision",
    "bf16": "16 bits with the range of fp32",
    "fp16": "16 bits with loss scaling",
}
MARKED_CELLS, EVERY_CELL = "%%amp cells", "every cell"
_COVERAGE = {
    MARKED_CELLS: "Only cells that start with %%amp",
    EVERY_CELL: "Every cell that runs a model, as %amp on does",
}


class Settings:
    def __init__(self) -> None:
        self._shown: tuple[Request, bool] | None = None
        self.runtime = _runtime_for(STATE.default)
        self._precision = Choice(_PRECISIONS, self._choose_precision)
        self._coverage = Choice(_COVERAGE, self._choose_coverage).add_class("amp-coverage")
        self._header, self._captions, self._error, self._refused, self._next = (
            widgets.HTML() for _ in range(5)
        )
        groups = grouped_fields()
        self._fields = [field for fields in groups.values() for field in fields]
        options = box([_group(title, fields) for title, fields in groups.items()], "amp-more")
        more = widgets.ToggleButton(description="More", tooltip="Further precisions and options")
        more.observe(lambda change: reveal(options, change["new"]), "value")
        reveal(options, False)
        controls = [box([self._precision, self._captions], "amp-toggles"), self._coverage, more]
        waiting = widgets.HTML(page(content.waiting()).html).add_class("amp-waiting")
        self.widgets = [
            *(self._header, box(controls, "amp-row", "amp-controls"), waiting, self._error),
            *(options, self._refused, self._next),
        ]
        self.refresh()
        for field in self._fields:
            field.control.observe(partial(self._edited, field), "value")

    def refresh(self) -> None:
        """Follow the kernel's default."""
        request, earlier = STATE.default, self._shown
        if earlier == (request, STATE.every_cell):
            return
        self._shown = request, STATE.every_cell
        self.runtime = _runtime_for(request)
        self._show_choices()
        for field in self._fields:
            is_unchanged = earlier is not None and field.value_for(earlier[0]) == field.value_for(request)
            if not (field.holds_refused_text and is_unchanged):
                field.show(request)
        self._header.value = page(runtime_line(self.runtime)).html
        self._captions.value = page(content.captions(self.runtime)).html
        self._error.value = ""
        self.show_next_run()

    def show_next_run(self) -> None:
        refused = [field.control.description for field in self._fields if field.holds_refused_text]
        self._refused.value = page(content.not_applied(refused)).html
        self._next.value = page(content.next_run(STATE.default, self.runtime)).html

    def change(self, build: Callable[[], Request], every_cell: bool | None = None) -> None:
        """Try a new default. If it is refused, say why under the toggles."""
        self._error.value = _try_default(build, every_cell).html
        self._show_choices()
        self._retry_refused_text()

    def _show_choices(self) -> None:
        self._precision.show(STATE.default.precision)
        self._coverage.show(EVERY_CELL if STATE.every_cell else MARKED_CELLS)

    def _choose_precision(self, name: str) -> None:
        self.change(lambda: STATE.default.updated(precision=name))

    def _choose_coverage(self, name: str) -> None:
        self.change(lambda: STATE.default, every_cell=name == EVERY_CELL)

    def _edited(self, field: Field, change: Mapping[str, object]) -> None:
        # refresh() sets controls too, but only to the default's values.
        if change["new"] != field.value_for(STATE.default):
            self._apply(field)
            self._retry_refused_text()
        elif field.holds_refused_text:
            field.show(STATE.default)
            self.show_next_run()

    def _apply(self, field: Field) -> None:
        value = field.control.value
        if problem := _try_default(lambda: STATE.default.updated(**{field.option: field.read(value)})):
            field.refuse(problem, STATE.default)
        else:
            field.show(STATE.default)

    def _retry_refused_text(self) -> None:
        """It may have been refused only for clashing with the setting that has just changed."""
        for field in self._fields:
            if field.holds_refused_text:
                self._apply(field)
        self.show_next_run()


def _group(title: str, fields: list[Field]) -> widgets.Box:
    label = widgets.HTML(page(heading(title)).html).add_class("amp-title")
    return box([label, *(field.widget for field in fields)], "amp-group")


def _try_default(build: Callable[[], Request], every_cell: bool | None = None) -> View:
    """Make a request the default if it can run here, and otherwise say why not."""
    on = STATE.every_cell if every_cell is None else every_cell
    try:
        request = build()
        if every_cell is not False:  # switching off always works
            checked(request, on)
    except AmpError as error:
        return page(content.problem(error))
    if request != STATE.default:
        STATE.set_default(request)
    STATE.set_every_cell(on)
    return View()


def _runtime_for(request: Request) -> Runtime:
    try:
        return backends.detect(request.device)
    except AmpError:  # the panel must open even if the default names a device that is absent
        return backends.detect()
