"""--channels-last: convolutions get their input in the layout that their kernels prefer, and pass it on.

The weights stay as they are. In that layout they would not save with safetensors, and a write through
`weight.flatten()` would be lost.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.compiler import transparent
from amp_nb.compat.patches import Patch, instead_of
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.state.containers import map_tensors

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_CONV_2D: Patch["ChannelsLast"] = Patch(nn.Conv2d, "forward")
_CONV_3D: Patch["ChannelsLast"] = Patch(nn.Conv3d, "forward")


@transparent
def _in_layout(patch: Patch["ChannelsLast"], batch: Tensor, dimensions: int) -> Tensor:
    if (
        patch.owner is not None
        and isinstance(batch, Tensor)
        and batch.dim() == dimensions
        and not under_torch_func()
    ):
        return batch.to(memory_format=_LAYOUTS[dimensions])
    return batch


@_CONV_2D.stand_in
@transparent
def forward_2d(self: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _CONV_2D.original(self, _in_layout(_CONV_2D, input, 4), *args, **kwargs)


@_CONV_3D.stand_in
@transparent
def forward_3d(self: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _CONV_3D.original(self, _in_layout(_CONV_3D, input, 5), *args, **kwargs)


def _usual_layout(tensor: Tensor) -> Tensor:
    layout = _LAYOUTS.get(tensor.dim()) if tensor.layout is torch.strided and not under_torch_func() else None
    return tensor.contiguous() if layout and tensor.is_contiguous(memory_format=layout) else tensor


class ChannelsLast(Part):
    patches = (_CONV_2D, _CONV_3D)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._saw_convolution = False
        run.events.model.listen(self._new_model)

    @instead_of(Tensor, "view", "view_as", traceable=True)
    def _view(self, view: Callable[..., Tensor], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        try:
            return view(tensor, *args, **kwargs)
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
        self.run.findings.note(
            "channels-last-view",
            "A .view met a channels-last tensor, so it was given a copy. If the cell writes through that view, "
            "leave out --channels-last.",
        )
        return view(tensor.contiguous(), *args, **kwargs)

    def _new_model(self, model: nn.Module, _: Any) -> None:
        if any(isinstance(each, CONVOLUTIONS) for each in model.modules()):
            self._saw_convolution = True
            self.run.around_outermost.add(self._usual_outputs)

    def _usual_outputs(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        """What a model returns may outlive the cell, and meet a .view there."""
        return map_tensors(proceed(module, args, kwargs), _usual_layout, args)

    def conclude(self, error: BaseException | None) -> None:
        if not self._saw_convolution and error is None:
            message = "--channels-last found no 2-D or 3-D convolution. Leave it out."
            self.run.findings.note("option-unused", message, "channels-last")
