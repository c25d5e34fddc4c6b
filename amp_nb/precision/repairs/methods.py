"""Tensor methods that a kernel cannot repair, or not without slowing other ops."""

from typing import Any

import torch

from amp_nb.compat.compiler import never_compiled
from amp_nb.compat.patches import Patch
from amp_nb.precision.repairs import state
from amp_nb.precision.repairs.constants import fitted
from amp_nb.state.containers import HALVES

# Where each method takes its constant.
_POSITIONS = {
    "__setitem__": 1,  # torch rounds the number to -inf before any kernel sees it
    "new_tensor": 0,  # likewise
    "fill_": 0,  # a kernel for it would also run inside sum, ones and many others
}


def _patch(name: str, place: int) -> Patch[bool]:
    patch: Patch[bool] = Patch(torch.Tensor, name)

    @patch.stand_in
    @never_compiled
    def method(self: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or self.dtype
        if dtype in HALVES and state.runs and len(args) > place:
            args = (*args[:place], fitted(name, args[place], dtype), *args[place + 1 :])
        try:
            return patch.original(self, *args, **kwargs)
        except Exception as error:
            error.__traceback__ = None  # it ends at the caller's line, as it does without amp_nb
            raise

    return patch


_PATCHES = [_patch(name, place) for name, place in _POSITIONS.items()]


def install() -> None:
    for patch in _PATCHES:
        patch.place(True)


def remove() -> None:
    for patch in _PATCHES:
        patch.remove()
