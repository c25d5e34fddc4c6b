"""One control for each option of a request."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets

from amp_nb.notebook.panel.content import TOGGLES
from amp_nb.spec.errors import AmpError
from amp_nb.spec.request import SPELLINGS, SWITCHES, Request, flag_for, format_scale


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Field:
    option: str
    widget: Any
    show: Callable[[Any], Any] = _same  # from the request's value to the widget's
    read: Callable[[Any], Any] = _same  # and back, in a spelling that Request.updated accepts

    def value_for(self, request: Request) -> Any:
        return self.show(getattr(request, self.option))


def precision_toggles() -> Field:
    """With one of the further precisions, no toggle is down."""
    toggles = widgets.ToggleButtons(options=TOGGLES)
    return Field("precision", toggles, show=lambda name: name if name in TOGGLES else None)


def value_fields() -> list[Field]:
    return [
        _menu("precision", *SPELLINGS),
        _text("device", "auto", show=lambda device: device or "", read=lambda text: text.strip() or None),
        _menu("scope", "cell", "model"),
        _menu("outputs", "fp32", "raw"),
        _text("loss_scale", "dynamic, off or 1024", show=_scale, read=lambda text: text.strip() or "dynamic"),
        _text("keep_fp32", "head LayerNorm", show=_patterns, read=_words),
        _text("env", "NAME=VALUE", show=lambda flags: shlex.join(map("=".join, flags)), read=_words),
        _text("nproc", "1", show=str, read=lambda text: text.strip() or 1),
        _menu("strategy", "ddp", "fsdp", "deepspeed"),
    ]


def switch_fields() -> list[Field]:
    return [Field(name, widgets.Checkbox(description=flag_for(name), indent=False)) for name in SWITCHES]


def _menu(option: str, *choices: str) -> Field:
    return Field(option, widgets.Dropdown(options=choices, description=flag_for(option)))


def _text(option: str, example: str, show: Callable[[Any], str], read: Callable[[str], Any]) -> Field:
    box = widgets.Text(description=flag_for(option), placeholder=example, continuous_update=False)
    return Field(option, box, show, read)


def _scale(scale: str | float) -> str:
    return scale if isinstance(scale, str) else format_scale(scale)


def _patterns(patterns: tuple[str | type, ...]) -> str:
    names = [each if isinstance(each, str) else each.__name__ for each in patterns]
    return " ".join(shlex.quote(name) if set(name) & set(" '\"\\") else name for name in names)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise AmpError(f"A quote is not closed in: {text}. Close it.") from None
