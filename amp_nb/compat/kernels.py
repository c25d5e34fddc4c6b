"""Kernels that work on many tensors at once, and other private corners of torch."""

from typing import Any

import torch
from torch.utils.data import dataloader

PRIVATE_NAMES = (
    "torch._amp_foreach_non_finite_check_and_unscale_",
    "torch._foreach_mul_",
    "torch._foreach_zero_",
    "torch._C._autograd._profiler_enabled",
    "torch.Tensor._values",
    "torch.nn.modules.batchnorm._NormBase",
    "torch.utils.data.dataloader._BaseDataLoaderIter",
)

LOADER_FETCH = (dataloader._BaseDataLoaderIter, "__next__")
NORMALISATION_LAYERS = (
    torch.nn.modules.batchnorm._NormBase,
    torch.nn.LayerNorm,
    torch.nn.GroupNorm,
    torch.nn.RMSNorm,
)

multiply_all_: Any = torch._foreach_mul_
zero_all_: Any = torch._foreach_zero_
is_profiling = torch._C._autograd._profiler_enabled
# (tensors, found, factor): multiplies in place, and sets `found` to 1 if any value was not finite.
check_and_multiply_all_: Any = torch._amp_foreach_non_finite_check_and_unscale_


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """The values of a sparse tensor, sharing its memory, whether or not it is coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()
