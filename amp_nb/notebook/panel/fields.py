"""The options under More: one labelled control for each, with its own error.

There are no drop-down menus, because JupyterLab takes the letters typed in one for its own shortcuts.
"""

from collections.abc import Iterable

import ipywidgets as widgets

from amp_nb.notebook.panel.layout import box
from amp_nb.spec.options import split_words
from amp_nb.spec.request import REPEATABLE, SPELLINGS, Request, flag_for


class Field:
    """A text field if it has an `example`, a row of buttons if it has `choices`, and otherwise a check box."""

    def __init__(
        self, option: str, label: str, tip: str, example: str = "", choices: Iterable[str] = ()
    ) -> None:
        self.option, self._default = option, getattr(Request(), option)
        tip = f"{tip} On a cell: {flag_for(f'no_{option}' if self._default is True else option)}"
        classes = ["amp-field", f"amp-{option.replace('_', '-')}"]
        if example:
            self.control = widgets.Text(description=label, placeholder=example, continuous_update=False)
        elif names := list(choices):
            self.control = widgets.ToggleButtons(
                options=names, description=label, tooltips=[tip] * len(names)
            )
        else:
            self.control = widgets.Checkbox(description=label, indent=False)
            classes.append("amp-switch")
        # The second name is that of ipywidgets 7.
        setattr(self.control, "tooltip" if self.control.has_trait("tooltip") else "description_tooltip", tip)
        self.error = widgets.HTML()
        self.widget = box([self.control, self.error], *classes)

    def value_for(self, request: Request) -> object:
        if isinstance(self.control, widgets.Text):
            return " ".join(request.words(self.option))
        return getattr(request, self.option)

    def show(self, request: Request) -> None:
        self.control.value = self.value_for(request)

    def read(self) -> object:
        value = self.control.value
        if self.option in REPEATABLE:
            return split_words(value)
        return (value.strip() or self._default) if isinstance(value, str) else value


def grouped_fields() -> dict[str, list[Field]]:
    return {
        "Precision": _precision_fields(),
        "Correctness": _correctness_fields(),
        "Speed and memory": _speed_fields(),
        "Devices and output": _device_fields(),
    }


def _precision_fields() -> list[Field]:
    scopes = "auto: at a weight. cell: at every matrix product. model: only inside modules."
    scaling = "Keeps small fp16 gradients from becoming zero: dynamic, off or a power of two."
    return [
        Field(
            "precision", "All precisions", "-true and -master also convert the weights.", choices=SPELLINGS
        ),
        Field("scope", "Where 16 bits start", scopes, choices=("auto", "cell", "model")),
        Field("outputs", "Model outputs", "Return them as fp32, or as computed.", choices=("fp32", "raw")),
        Field("loss_scale", "Loss scale", scaling, example="dynamic"),
        Field("emulate", "Emulate 16 bits", "Round as 16-bit hardware would, to preview its results here."),
    ]


def _correctness_fields() -> list[Field]:
    modules = "Names, globs or classes, separated by spaces."
    children = f"Their children stay in 16 bits. {modules}"
    return [
        Field("keep_fp32", "Modules kept in fp32", modules, example="head LayerNorm"),
        Field("fp32_ops", "Modules whose own ops run in fp32", children, example="blocks.*.attn"),
        Field("check", "Check against fp32", "Compare the model's results with those of fp32."),
        Field("heal", "Cure faults automatically", "Move what goes wrong in 16 bits to fp32, and say so."),
    ]


def _speed_fields() -> list[Field]:
    loading = "Load the cell's DataLoaders in this many processes, ahead of the loop."
    return [
        Field("workers", "Data loading processes", loading, example="as the cell sets them"),
        Field("recompute", "Recompute activations", "Save memory by running repeated blocks twice."),
        Field("fused", "Fused optimizer", "Update the weights in fewer kernels."),
        Field("channels_last", "Channels-last layout", "Store images in the order that convolutions prefer."),
        Field("compile", "Compile the model", "Use torch.compile. The first steps are slow."),
        Field("tf32", "TF32 for fp32 products", "Faster and less exact, on an Ampere GPU or later."),
        Field("cudnn_benchmark", "Autotune cuDNN", "Try out convolution kernels once for each input shape."),
    ]


def _device_fields() -> list[Field]:
    sharing = "ddp copies the model. fsdp and deepspeed split its state between the processes."
    variables = "Set only while the cell runs. Separate them with spaces."
    return [
        Field("device", "Device", "cpu, cuda, cuda:1, mps or xla. Empty means the best one.", example="auto"),
        Field("nproc", "Processes", "Train on this many devices.", example="1"),
        Field("strategy", "How processes share the model", sharing, choices=("ddp", "fsdp", "deepspeed")),
        Field("env", "Environment variables", variables, example="NAME=VALUE"),
        Field("quiet", "Show only warnings", "No live view and no summary under the cell."),
    ]
