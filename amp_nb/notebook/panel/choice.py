"""A row of buttons of which one is chosen, and where the last click wins even if the kernel is busy.

While a widget waits for the kernel, the front end holds back its further changes, so they arrive after any
cell that was queued meanwhile. Clicks are never held back, but a click does not say which button it hit.
So each button is a widget of its own.
"""

from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets


class Choice(widgets.Box):
    """The page presses a button at once. Until the kernel has marked it as chosen, it shows as waiting."""

    def __init__(self, tooltips: Mapping[str, str], choose: Callable[[str], None]) -> None:
        self.chosen: str | None = None
        self.buttons = {
            name: widgets.ToggleButtons(options=[name], value=None, tooltips=[tooltip])
            for name, tooltip in tooltips.items()
        }
        self._choose = choose
        # The page draws a button again when its class changes, and so drops its keyboard focus. A box is marked.
        super().__init__([widgets.Box([button]) for button in self.buttons.values()])
        self.add_class("amp-choice")
        for name, button in self.buttons.items():
            button.on_msg(partial(self._clicked, name))
            button.observe(self._pressed, "value")

    def show(self, chosen: str | None) -> None:
        self.chosen = chosen
        for (name, button), box in zip(self.buttons.items(), self.children, strict=True):
            button.value = name if name == chosen else None
            (box.add_class if name == chosen else box.remove_class)("amp-chosen")

    def _clicked(self, name: str, widget: object, message: Mapping[str, object], buffers: object) -> None:
        if message.get("event") == "click":
            self._choose(name)

    def _pressed(self, change: Mapping[str, str | None]) -> None:
        if change["new"] is not None and change["new"] != self.chosen:
            self._choose(change["new"])
