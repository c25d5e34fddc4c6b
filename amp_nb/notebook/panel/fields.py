"""The options under More: one labelled control for each, with its own error.

There are no drop-down menus, because JupyterLab takes the letters typed in one for its own shortcuts.
"""

import shlex
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets as widgets

from amp_nb.notebook.panel.layout import box, set_tooltip
from amp_nb.spec.environment import shown
from amp_nb.spec.errors import AmpError
from amp_nb.spec.request import SPELLINGS, Request, flag_for, format_scale
from amp_nb.views import View


def _same(value: object) -> object:
    return value


class Field:
    """`show` turns the request's value into the control's, and `read` turns it back."""

    def __init__(
        self,
        option: str,
        control: widgets.ValueWidget,
        tooltip: str,
        show: Callable[[Any], object] = _same,
        read: Callable[[Any], object] = _same,
    ) -> None:
        self.option, self.control, self.read, self._show = option, control, read, show
        self._error = widgets.HTML()
        # A widget's text can be saved with the notebook, so a secret must not stay in it.
        self._keeps_refused_text = isinstance(control, widgets.Text) and option != "env"
        self.widget = box([control, self._error], "amp-field", f"amp-{option.replace('_', '-')}")
        flag = flag_for(f"no_{option}" if getattr(Request(), option) is True else option)
        self.tooltip = f"{tooltip} On a cell: {flag}"
        set_tooltip(control, self.tooltip)

    @property
    def holds_refused_text(self) -> bool:
        return bool(self._error.value) and self._keeps_refused_text

    def value_for(self, request: Request) -> object:
        return self._show(getattr(request, self.option))

    def show(self, request: Request) -> None:
        self.control.value = self.value_for(request)
        self._error.value = ""

    def refuse(self, problem: View, request: Request) -> None:
        """Text stays, to be corrected. Any other control goes back to what is in effect."""
        if not self._keeps_refused_text:
            self.show(request)
        self._error.value = problem.html


def grouped_fields() -> dict[str, list[Field]]:
    return {
        "Precision": _precision_fields(),
        "Correctness": _correctness_fields(),
        "Speed and memory": _speed_fields(),
        "Devices and output": _device_fields(),
    }


def _precision_fields() -> list[Field]:
    return [
        _one_of(
            "precision", "All precisions", "-true and -master also store the weights in 16 bits.", SPELLINGS
        ),
        _one_of(
            "scope",
            "Where 16 bits start",
            "auto: at a weight. cell: at every matrix product. model: only inside modules.",
            ("auto", "cell", "model"),
        ),
        _one_of(
            "outputs", "Model outputs", "Return a model's outputs as fp32, or as computed.", ("fp32", "raw")
        ),
        _text(
            "loss_scale",
            "Loss scale",
            "Keeps small fp16 gradients from becoming zero: dynamic, off or a power of two.",
            "dynamic, off or 1024",
            show=lambda scale: scale if isinstance(scale, str) else format_scale(scale),
            read=lambda text: text.strip() or "dynamic",
        ),
        _switch("emulate", "Emulate 16 bits", "Round as 16-bit hardware would, to preview its results here."),
    ]


def _correctness_fields() -> list[Field]:
    modules = "Names, globs or classes, separated by spaces."
    return [
        _text("keep_fp32", "Modules kept in fp32", modules, "head LayerNorm", _patterns, _words),
        _text(
            "fp32_ops",
            "Modules whose own ops run in fp32",
            f"Their children stay in 16 bits. {modules}",
            "blocks.*.attn",
            _patterns,
            _words,
        ),
        _switch("check", "Check against fp32", "Compare the model's results with those of fp32."),
        _switch("heal", "Cure faults automatically", "Move what goes wrong in 16 bits to fp32, and say so."),
    ]


def _speed_fields() -> list[Field]:
    return [
        _text(
            "workers",
            "Data loading processes",
            "Load the cell's DataLoaders in this many processes, ahead of the loop.",
            "as the cell sets them",
            show=lambda count: str(count or ""),
            read=lambda text: text.strip() or None,
        ),
        _switch("recompute", "Recompute activations", "Save memory by running repeated blocks twice."),
        _switch("fused", "Fused optimizer", "Update the weights in fewer kernels."),
        _switch(
            "channels_last", "Channels-last layout", "Store images in the order that convolutions prefer."
        ),
        _switch("compile", "Compile the model", "Use torch.compile. The first steps are slow."),
        _switch("tf32", "TF32 for fp32 products", "Faster and less exact, on an Ampere GPU or later."),
        _switch(
            "cudnn_benchmark", "Autotune cuDNN", "Try out convolution kernels once for each input shape."
        ),
    ]


def _device_fields() -> list[Field]:
    return [
        _text(
            "device",
            "Device",
            "cpu, cuda, cuda:1, mps or xla. Leave it empty for the best one here.",
            "auto",
            show=lambda device: device or "",
            read=lambda text: text.strip() or None,
        ),
        _text("nproc", "Processes", "Train on this many devices.", "1", str, lambda text: text.strip() or 1),
        _one_of(
            "strategy",
            "How processes share the model",
            "ddp copies the model. fsdp and deepspeed split its state between the processes.",
            ("ddp", "fsdp", "deepspeed"),
        ),
        _text(
            "env",
            "Environment variables",
            "Set only while the cell runs. Separate them with spaces.",
            "NAME=VALUE",
            show=lambda flags: shlex.join(map("=".join, shown(flags))),
            read=_words,
        ),
        _switch("quiet", "Show only warnings", "No live view and no summary under the cell."),
    ]


def _one_of(option: str, label: str, tooltip: str, choices: Iterable[str]) -> Field:
    field = Field(option, widgets.ToggleButtons(options=list(choices), description=label), tooltip)
    field.control.tooltips = [field.tooltip] * len(field.control.options)
    return field


def _switch(option: str, label: str, tooltip: str) -> Field:
    field = Field(option, widgets.Checkbox(description=label, indent=False), tooltip)
    field.widget.add_class("amp-switch")
    return field


def _text(
    option: str,
    label: str,
    tooltip: str,
    example: str,
    show: Callable[[Any], str],
    read: Callable[[str], object],
) -> Field:
    control = widgets.Text(description=label, placeholder=example, continuous_update=False)
    return Field(option, control, tooltip, show, read)


def _patterns(patterns: tuple[str | type, ...]) -> str:
    names = [each if isinstance(each, str) else each.__name__ for each in patterns]
    return " ".join(shlex.quote(name) if set(name) & set(" '\"\\") else name for name in names)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise AmpError("A quote is not closed. Close it.") from None
