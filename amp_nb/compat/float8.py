"""The dtype inside torchao's float8 tensors."""

import torch
from torch import Tensor

# Its name in torchao 0.10, and in later releases.
_WRAPPERS = ("Float8Tensor", "Float8TrainingTensor")


def stored_dtype(tensor: Tensor) -> torch.dtype:
    """Such a tensor's `.dtype` is the one that it was made from."""
    return getattr(tensor, "_data", tensor).dtype if type(tensor).__name__ in _WRAPPERS else tensor.dtype
