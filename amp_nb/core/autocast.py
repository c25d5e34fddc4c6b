"""Autocast's flags, set directly.

`torch.autocast` around a whole loop would keep its first weight casts for good, and would stop a block of
the user's own from ever clearing its cache.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.compiler import transparent
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Part

_NUMPY: Patch["Autocast"] = Patch(Tensor, "numpy")


@_NUMPY.stand_in
@transparent
def numpy(self: Tensor, *, force: bool = False) -> Any:
    __tracebackhide__ = True
    widen = _NUMPY.owner is not None and self.dtype is torch.bfloat16  # NumPy has no bfloat16
    return _NUMPY.original(self.float() if widen else self, force=force)


@contextmanager
def autocast_flags(device: str, enabled: bool, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Autocast on or off for this thread, with the weight cache off."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    cached = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype or before[1])
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])
        torch.set_autocast_cache_enabled(cached)


class Autocast(Part):
    """Turns autocast on for the body."""

    def install(self, stack: ExitStack) -> None:
        plan = self.run.plan
        if not plan.autocast:
            return
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(autocast_flags(plan.device, plan.request.scope == "cell", self.run.dtype))
        if plan.dtype == "bfloat16":
            _NUMPY.install(stack, self)
