"""Which 16-bit tensors count as large logits, and who is using one where fp32 code would have made a copy."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from amp_nb.compat.autograd import in_custom_function, may_be_recomputed, under_torch_func
from amp_nb.compat.tensors import is_dense

LEAST_CLASSES = 8192
LEAST_VALUES = 2**21  # the copies of fewer are not worth avoiding
# For each storage, the functions that have its borrowers take their own copy. They keep no tensor alive.
_LOANS: "weakref.WeakKeyDictionary[torch.UntypedStorage, list[Callable[[], None]]]"
_LOANS = weakref.WeakKeyDictionary()


def is_plain(tensor: object) -> bool:
    """XLA's compiler plans its own memory, and a subclass has its own rules."""
    return type(tensor) is Tensor and is_dense(tensor) and (tensor.is_cpu or tensor.is_cuda)


def has_many_classes(logits: Tensor) -> bool:
    return is_plain(logits) and max(logits.shape[1:], default=0) >= LEAST_CLASSES


def is_large(logits: Tensor, class_dimension: int = -1) -> bool:
    if not has_many_classes(logits) or logits.shape[class_dimension] < LEAST_CLASSES:
        return False
    # A checkpoint keeps no logits anyway, and its second pass has to save what its first one did.
    is_transformed = under_torch_func() or may_be_recomputed() or in_custom_function()
    return logits.numel() >= LEAST_VALUES and not is_transformed and unpack_dual(logits).tangent is None


def borrow(tensor: Tensor, take_own_copy: Callable[[], None]) -> None:
    _LOANS.setdefault(tensor.untyped_storage(), []).append(take_own_copy)


def is_borrowed(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _LOANS


def recall_loans(tensors: Iterable[Tensor]) -> bool:
    """Call it before any of them is changed in place. Returns whether one was borrowed."""
    if not _LOANS or under_torch_func():
        return False
    loans = [x for tensor in filter(is_plain, tensors) for x in _LOANS.pop(tensor.untyped_storage(), ())]
    for take_own_copy in loans:
        take_own_copy()
    return bool(loans)
