"""Which calls of a Linear layer run in fp8. Each function gives the reason against, or None."""

import torch
from torch import Tensor, nn

from amp_nb.compat.tensors import is_dense

SIZE_MULTIPLE = 16  # what CUDA's float8 matrix product requires
LEAST_SIZE = 1024  # in a smaller layer, finding the scales and casting take longer than fp8 saves
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def against_layer(layer: nn.Linear, device: str, previews: bool) -> str | None:
    """A preview, under --emulate, takes small layers too."""
    weight = layer.weight
    if type(weight) not in (nn.Parameter, Tensor) or weight.dtype not in WEIGHT_DTYPES:
        return "its weight is quantized, sharded or float64"
    if weight.device.type != device:
        return f"its weight is not on {device}"
    outputs, inputs = weight.shape
    if outputs % SIZE_MULTIPLE or inputs % SIZE_MULTIPLE or not (outputs and inputs):
        return f"a size is not a multiple of {SIZE_MULTIPLE}"
    if not previews and min(outputs, inputs) < LEAST_SIZE:
        return f"a size is below {LEAST_SIZE}, too small to gain"
    return None


def against_call(batch: Tensor, device: str) -> str | None:
    if not torch.is_autocast_enabled(device):
        return "autocast is off there, as under --keep-fp32"
    if not is_dense(batch) or batch.dtype not in WEIGHT_DTYPES or batch.numel() == 0:
        return "its input is empty, nested, sparse or float64"
    return None
