"""Whether a tensor's memory is its own."""

import torch

from amp_nb.compat.features import Feature, private

PRIVATE_NAMES = {Feature.SHORTCUTS: ("torch._C._storage_Use_Count", "torch.UntypedStorage._cdata")}
_use_count = private("torch._C._storage_Use_Count", False)


def _holders(tensor: torch.Tensor) -> int | None:
    storage = tensor.untyped_storage()
    address = getattr(storage, "_cdata", None)
    # Memory that cannot be resized is on loan, from a mapped file or from another process.
    return _use_count(address) if _use_count and address and storage.resizable() else None


_ALONE = _holders(torch.empty(1, device="cpu"))


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether no view, `state_dict` or graph can see it, so that it may be overwritten with another dtype."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not (is_dense and (tensor.is_cuda or tensor.is_cpu) and tensor.is_contiguous()):
        return False
    return _ALONE is not None and _holders(tensor) == _ALONE
