"""A tensor's memory, and whether something else can write to it, which its version would not show."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, TypeGuard

import torch
from torch import Tensor, UntypedStorage, nn

from amp_nb.compat.features import Feature, private

PRIVATE_NAMES = {
    Feature.CORE: (
        "torch._C._storage_Use_Count",
        "torch.UntypedStorage._cdata",
        "torch.Tensor._base",
        "torch.Tensor._version",
    )
}
_use_count = private("torch._C._storage_Use_Count")
_FLOAT8_WRAPPERS = ("Float8Tensor", "Float8TrainingTensor")  # in torchao 0.10, and in later releases
BASE_GETTER = private("torch.Tensor._base.__get__")  # as `__torch_function__` is shown it
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")  # of a view


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """In an op's arguments or results, where only lists and tuples hold them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def version(tensor: Tensor) -> int:
    """A number that grows with each in-place change. An inference tensor keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def sum_of_versions(tensors: Iterable[Tensor]) -> int:
    return sum(map(attrgetter("_version"), tensors))


def is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether it is an ordinary tensor or parameter. A subclass may be sharded, quantized or lazy."""
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested  # type: ignore[attr-defined]


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """None for one with no memory of its own: on XLA, sparse, lazy, or a wrapper around other tensors."""
    is_wrapper = type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__")
    try:
        has_none = is_wrapper or tensor.layout is not torch.strided or tensor.device.type == "xla"
        return None if has_none else tensor.untyped_storage()
    except (RuntimeError, ValueError):
        return None


def _tensors_using(storage: UntypedStorage) -> int:
    return _use_count(storage._cdata) - 1  # the Python object counts too


def sole_storage(tensor: Tensor) -> UntypedStorage | None:
    """None if a view, a `state_dict`, a graph or another process shares it. NumPy or a file makes it unresizable."""
    storage = storage_of(tensor) if is_dense(tensor) else None
    if storage is None or _tensors_using(storage) > 1 or (tensor.is_cpu and storage.is_shared()):
        return None
    return storage if storage.resizable() else None


def is_weight(tensor: Tensor) -> bool:
    """Whether it is a parameter or a trainable leaf, or a view of one such as `weight.T`."""
    if (base := tensor._base) is not None and not (tensor.requires_grad and tensor.is_leaf):
        tensor = base
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def may_be_a_weight(tensor: Tensor) -> bool:
    """Whether writing to it may change a weight of the kind that autocast keeps a copy of."""
    if tensor.dtype is not torch.float32:
        return False
    whole = tensor if (base := tensor._base) is None else base
    if whole.requires_grad:
        return whole.is_leaf
    storage = storage_of(tensor)
    return storage is not None and _tensors_using(storage) > (1 if base is None else 2)


def stored_dtype(tensor: Tensor) -> torch.dtype:
    """The `.dtype` of torchao's float8 tensor is the one that it was made from."""
    return (getattr(tensor, "_data", tensor) if type(tensor).__name__ in _FLOAT8_WRAPPERS else tensor).dtype
