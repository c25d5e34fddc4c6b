"""Tensor methods that a kernel cannot repair, or not without slowing other ops."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from amp_nb.compat.compiler import never_compiled
from amp_nb.precision.repairs import state
from amp_nb.precision.repairs.constants import fitted
from amp_nb.state.containers import HALVES

Method = Callable[..., Any]

# Where each method takes its constant.
_POSITIONS = {
    "__setitem__": 1,  # torch rounds the number to -inf before any kernel sees it
    "new_tensor": 0,  # likewise
    "fill_": 0,  # a kernel for it would also run inside sum, ones and many others
}


def _replacement(name: str, place: int) -> Method:
    original = getattr(torch.Tensor, name)

    @wraps(original)
    @never_compiled
    def method(self: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or self.dtype
        if dtype in HALVES and state.runs and len(args) > place:
            args = (*args[:place], fitted(name, args[place], dtype), *args[place + 1 :])
        try:
            return original(self, *args, **kwargs)
        except Exception as error:
            error.__traceback__ = None  # it ends at the caller's line, as it does without amp_nb
            raise

    return method


# torch.Tensor inherits these from its C base class, so deleting a replacement restores the original.
_REPLACEMENTS = {
    name: _replacement(name, place) for name, place in _POSITIONS.items() if name not in vars(torch.Tensor)
}


def install() -> None:
    for name, method in _REPLACEMENTS.items():
        if name not in vars(torch.Tensor):  # another library's patch stays
            setattr(torch.Tensor, name, method)


def remove() -> None:
    for name, method in _REPLACEMENTS.items():
        if vars(torch.Tensor).get(name) is method:
            delattr(torch.Tensor, name)
