"""Tells whether a tensor's memory can be written through something else, which its version would not show."""

import torch
from torch import Tensor, UntypedStorage

from amp_nb.compat.features import Feature, private
from amp_nb.compat.module_state import base_of

PRIVATE_NAMES = {Feature.CORE: ("torch._C._storage_Use_Count", "torch.UntypedStorage._cdata")}
_use_count = private("torch._C._storage_Use_Count")


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """None for one with no memory of its own: on XLA, sparse, lazy, or a wrapper around other tensors."""
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        return None
    try:
        return (
            tensor.untyped_storage()
            if tensor.layout is torch.strided and tensor.device.type != "xla"
            else None
        )
    except (RuntimeError, ValueError):
        return None


def tensors_using(storage: UntypedStorage) -> int:
    return _use_count(storage._cdata) - 1  # the Python object counts too


def may_be_a_weight(tensor: Tensor) -> bool:
    """Whether writing to it may change a weight of the kind that autocast keeps a copy of."""
    if tensor.dtype is not torch.float32:
        return False
    whole = tensor if (base := base_of(tensor)) is None else base
    if whole.requires_grad:
        return whole.is_leaf
    storage = storage_of(tensor)
    return storage is not None and tensors_using(storage) > (1 if base is None else 2)
