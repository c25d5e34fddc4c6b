"""Tensor methods that a kernel cannot repair, or not without slowing other ops."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from amp_nb.engine.repairs.constants import fitted
from amp_nb.engine.repairs.state import HALVES, report
from amp_nb.internals.dispatch import never_compiled

Method = Callable[..., Any]


def _setitem(original: Method) -> Method:
    # torch rounds a number to -inf before any kernel sees it.
    def setitem(self: torch.Tensor, index: Any, value: Any) -> Any:
        if self.dtype in HALVES:
            value = fitted("setitem", value, self.dtype)
        return original(self, index, value)

    return setitem


def _fill(original: Method) -> Method:
    # A kernel for fill_ would also run inside sum, ones and many others.
    def fill_(self: torch.Tensor, value: Any) -> Any:
        return original(self, fitted("fill_", value, self.dtype))

    return fill_


def _new_tensor(original: Method) -> Method:
    def new_tensor(self: torch.Tensor, data: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, fitted("new_tensor", data, kwargs.get("dtype") or self.dtype), *args, **kwargs)

    return new_tensor


def _numpy(original: Method) -> Method:
    def numpy(self: torch.Tensor, **kwargs: Any) -> Any:
        if self.dtype == torch.bfloat16:
            report("numpy", "gave an fp32 copy, as NumPy has no bf16")
            self = self.float()
        return original(self, **kwargs)

    return numpy


def _replacement(name: str, wrap: Callable[[Method], Method]) -> Method:
    original = getattr(torch.Tensor, name)
    return wraps(original)(never_compiled(wrap(original)))


_WRAPPERS = {"__setitem__": _setitem, "fill_": _fill, "new_tensor": _new_tensor, "numpy": _numpy}
# torch.Tensor inherits these from its C base class, so deleting a replacement restores the original.
_REPLACEMENTS = {
    name: _replacement(name, wrap) for name, wrap in _WRAPPERS.items() if name not in vars(torch.Tensor)
}


def install() -> None:
    for name, method in _REPLACEMENTS.items():
        if name not in vars(torch.Tensor):  # another library's patch stays
            setattr(torch.Tensor, name, method)


def remove() -> None:
    for name, method in _REPLACEMENTS.items():
        if vars(torch.Tensor).get(name) is method:
            delattr(torch.Tensor, name)
