"""--channels-last: convolution weights in the layout that their kernels prefer."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from amp_nb.engine.containers import map_tensors
from amp_nb.engine.context import Context, Part, Proceed
from amp_nb.engine.optimizer_state import match_state, weights_of
from amp_nb.engine.patching import Patch
from amp_nb.internals.compiler import transparent

CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_VIEW: Patch["ChannelsLast"] = Patch(Tensor, "view")
_VIEW_AS: Patch["ChannelsLast"] = Patch(Tensor, "view_as")


def _viewed(
    patch: Patch["ChannelsLast"], tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    __tracebackhide__ = True
    try:
        return patch.original(tensor, *args, **kwargs)
    except RuntimeError as error:
        if patch.owner is None or "view size is not compatible" not in str(error):
            raise
        viewable = patch.owner.viewable(tensor)
    return patch.original(viewable, *args, **kwargs)


@_VIEW.stand_in
@transparent
def view(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    __tracebackhide__ = True
    return (
        _VIEW.original(self, *args, **kwargs) if is_dynamo_compiling() else _viewed(_VIEW, self, args, kwargs)
    )


@_VIEW_AS.stand_in
@transparent
def view_as(self: Tensor, other: Tensor) -> Tensor:
    __tracebackhide__ = True
    return _VIEW_AS.original(self, other) if is_dynamo_compiling() else _viewed(_VIEW_AS, self, (other,), {})


transparent(_viewed)


def _usual_layout(tensor: Tensor) -> Tensor:
    layout = _LAYOUTS.get(tensor.dim()) if tensor.layout is torch.strided else None
    return tensor.contiguous() if layout and tensor.is_contiguous(memory_format=layout) else tensor


def _set_data(weight: Tensor, data: Tensor) -> None:
    weight.data = data
    if weight.grad is not None:
        weight.grad.data = torch.empty_like(data, dtype=weight.grad.dtype).copy_(weight.grad)


class ChannelsLast(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}  # with the data that each had
        self._seen: set[int] = set()
        self._optimizers: dict[int, Optimizer] = {}
        self._ever_converted = self._gave_up = False
        run.events.forward.append(self._forward)
        run.events.update.insert(0, self._update)
        run.around_outermost.add(self._usual_outputs)

    def install(self, stack: ExitStack) -> None:
        _VIEW.install(stack, self)
        _VIEW_AS.install(stack, self)

    def _forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if id(model) in self._seen or self._gave_up:
            return
        self._seen.add(id(model))
        with self.run.working(), torch.inference_mode(False):
            for module in model.modules():
                weight = dict(module.named_parameters(recurse=False)).get("weight")
                usable = (
                    weight is not None
                    and not nn.parameter.is_lazy(weight)
                    and id(weight) not in self._weights
                )
                if isinstance(module, CONVOLUTIONS) and weight is not None and usable:
                    self._weights[id(weight)] = weight, weight.data
                    _set_data(weight, weight.data.to(memory_format=_LAYOUTS[weight.dim()]))
                    self._ever_converted = True
            for optimizer in self._optimizers.values():
                match_state(optimizer, weights_of(optimizer), dtype=False)

    def _update(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            match_state(optimizer, weights_of(optimizer), dtype=False)

    def _usual_outputs(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        """What a model returns may outlive the cell, and meet a .view there."""
        __tracebackhide__ = True
        output = proceed(module, args, kwargs)
        return map_tensors(output, _usual_layout, args) if self._weights else output

    def viewable(self, tensor: Tensor) -> Tensor:
        """Something that `.view` accepts, in place of a tensor whose layout it does not."""
        for weight, _ in list(self._weights.values()):
            for owner in (weight, weight.grad):
                if owner is not None and (owner.data_ptr(), owner.shape) == (tensor.data_ptr(), tensor.shape):
                    # A copy would lose whatever the cell writes through the view.
                    self._gave_up = True
                    self.restore()
                    self.run.findings.warn(
                        "channels-last-undone",
                        "The cell takes a .view of a convolution's weight or gradient, which channels-last "
                        "does not allow, so the option was switched off. Leave out --channels-last.",
                    )
                    return owner if tensor is owner else owner.detach()
        if self._ever_converted:
            self.run.findings.note(
                "channels-last-view",
                "A .view met a channels-last tensor, so it was given a copy. "
                "Write .reshape or .flatten there, or leave out --channels-last.",
            )
        return tensor.contiguous() if self._ever_converted else tensor

    def restore(self) -> None:
        with torch.inference_mode(False):
            while self._weights:
                weight, original = self._weights.popitem()[1]
                fits = (original.shape, original.dtype, original.device) == (
                    weight.shape,
                    weight.dtype,
                    weight.device,
                )
                usual = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
                _set_data(weight, (original if fits else usual).copy_(weight.data))
            while self._optimizers:
                optimizer = self._optimizers.popitem()[1]
                match_state(optimizer, weights_of(optimizer), dtype=False)
        self._seen.clear()

    def conclude(self, error: BaseException | None) -> None:
        if not self._ever_converted and error is None:
            self.run.findings.note(
                "option-unused",
                "--channels-last found no 2-D or 3-D convolution. Leave it out.",
                "channels-last",
            )
