"""Small helpers that arrange widgets, and work alike in ipywidgets 7 and 8."""

from collections.abc import Callable, Iterator, Sequence

import ipywidgets as widgets


def box(children: Sequence[widgets.Widget], *classes: str) -> widgets.Box:
    made = widgets.Box(children)
    for name in classes:
        made.add_class(name)
    return made


def button(description: str, tooltip: str, action: Callable[[], None]) -> widgets.Button:
    made = widgets.Button(description=description, tooltip=tooltip)
    made.on_click(lambda _: action())
    return made


def reveal(widget: widgets.DOMWidget, shown: bool) -> None:
    widget.layout.display = None if shown else "none"


def parts_of(widget: widgets.Widget) -> Iterator[widgets.Widget]:
    """Every widget that this one owns, layouts and styles included. ipywidgets keeps each until it is closed."""
    yield from (getattr(widget, name) for name in ("layout", "style") if widget.has_trait(name))
    for child in getattr(widget, "children", ()):
        yield from parts_of(child)
        yield child
