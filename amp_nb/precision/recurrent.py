"""Keeps LSTMs, GRUs and RNNs out of fp16 in a bf16 run on CUDA.

Autocast gives cuDNN's recurrent layers fp16 whichever dtype was asked for. A bf16 run scales no loss, so their small
gradients would be lost. They run in the dtype of their own weights instead.
"""

import torch
from torch import Tensor, nn

from amp_nb.compat.modules import modules_of
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.state.containers import map_tensors
from amp_nb.state.models import Model


class RecurrentLayers(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        run.events.model.listen(self._new_model)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if any(isinstance(each, nn.RNNBase) for each in modules_of(module)):
            self.run.around_every_module.add(self._call, innermost=True)

    def _call(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> object:
        weight = next(module.parameters(), None) if isinstance(module, nn.RNNBase) else None
        asks_for_bf16 = (
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") is torch.bfloat16
        )
        if weight is None or not weight.is_cuda or not asks_for_bf16:
            return proceed(module, args, kwargs)
        if weight.dtype is torch.float32:
            self.run.facts["Recurrent layers"] = "fp32, as autocast would give cuDNN fp16 in place of bf16"

        def like_weight(tensor: Tensor) -> Tensor:
            return tensor.to(weight.dtype) if tensor.is_floating_point() else tensor

        with autocast_flags("cuda", False):
            return proceed(module, *map_tensors((args, kwargs), like_weight))
