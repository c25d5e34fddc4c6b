"""A Linear layer's forward pass through torchao's float8 training, with the layer itself left as it is.

torchao's own way is to replace each layer in the model. That would lose the layer's hooks, and a model that is
copied or pickled inside the cell would keep the replacements. So one replacement lends its `forward` to all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from amp_nb.spec.errors import AmpError

INSTALL = 'Run %pip install "torchao>=0.10".'


@contextmanager
def _autocast_off(device: str) -> Iterator[None]:
    """Leaves the weight cache's flag alone, which torchao's no_grad blocks switch off meanwhile."""
    try:
        torch.set_autocast_enabled(device, False)
        yield
    finally:
        torch.set_autocast_enabled(device, True)


class _Layer:
    """What torchao's `forward` reads from `self`. A subclass adds torchao's settings."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias


class Float8Product:
    def __init__(self, emulate: bool) -> None:
        try:
            from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        except Exception as error:  # a torchao that was built for another torch fails in many ways
            if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("torchao"):
                raise AmpError(
                    f"fp8 needs torchao 0.10 or later, which is not installed. {INSTALL}"
                ) from None
            raise AmpError(
                f"fp8 needs torchao, which could not be imported ({str(error)[:200]}). Install the release "
                f"of torchao that is made for torch {torch.__version__}, and restart the kernel."
            ) from None
        # The weight's gradient sums over the batch, whose size CUDA also needs to be a multiple of 16.
        config = Float8LinearConfig(emulate=emulate, pad_inner_dim=True)
        converted = convert_to_float8_training(nn.Linear(16, 16, device="meta"), config=config)
        settings = {name: value for name, value in vars(converted).items() if not name.startswith("_")}
        self._layer = type("Float8Layer", (_Layer,), settings)
        self._forward = type(converted).forward

    def __call__(self, layer: nn.Linear, batch: Tensor) -> Tensor:
        # torchao gives the result the input's dtype, and casts the input itself only on CUDA.
        device = batch.device.type
        batch = batch.to(torch.get_autocast_dtype(device))
        # Autocast would cast the float8 operands, which fails under torch.inference_mode().
        with torch.autocast(device, enabled=False) if is_dynamo_compiling() else _autocast_off(device):
            output = self._forward(self._layer(layer.weight, layer.bias), batch)
        # With no bias to add, it is a view from a custom Function, and autograd forbids in-place ops on those.
        return output.clone() if layer.bias is None and output.requires_grad else output


@cache
def float8_product(emulate: bool) -> Float8Product:
    """The same object in every run, so that code which was compiled in one cell serves the next."""
    return Float8Product(emulate)
