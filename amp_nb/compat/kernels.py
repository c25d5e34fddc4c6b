"""Kernels that work on many tensors at once, and other private corners of torch."""

from typing import Any

import torch

from amp_nb.compat.features import Feature, private

PRIVATE_NAMES = {
    Feature.CORE: (
        "torch.utils.data.dataloader._BaseDataLoaderIter",
        "torch.nn.modules.batchnorm._NormBase",
        "torch.Tensor._values",
        "torch._C._nn.binary_cross_entropy",
    ),
    Feature.LOSS_SCALING: (
        "torch._amp_foreach_non_finite_check_and_unscale_",
        "torch._foreach_mul_",
        "torch._foreach_zero_",
    ),
}

LOADER_FETCH = (private("torch.utils.data.dataloader._BaseDataLoaderIter"), "__next__")
BINARY_CROSS_ENTROPY = (private("torch._C._nn"), "binary_cross_entropy")
NORMALISATION_LAYERS = (
    private("torch.nn.modules.batchnorm._NormBase", torch.nn.BatchNorm2d),
    torch.nn.LayerNorm,
    torch.nn.GroupNorm,
    torch.nn.RMSNorm,
)


multiply_all_: Any = private("torch._foreach_mul_")
zero_all_: Any = private("torch._foreach_zero_")
# (tensors, found, factor): multiplies in place, and sets `found` to 1 if any value was not finite.
check_and_multiply_all_: Any = private("torch._amp_foreach_non_finite_check_and_unscale_")


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """The values of a sparse tensor, sharing its memory, whether or not it is coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()
