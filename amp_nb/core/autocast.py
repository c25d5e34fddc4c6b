"""Autocast's flags, set directly.

`torch.autocast` around a whole loop would keep its first weight casts for good, and would stop a block of
the user's own from ever clearing its cache.
"""

from contextlib import ExitStack

import torch

from amp_nb.core.context import Part


def _flags_of(device: str) -> tuple[bool, torch.dtype, bool]:
    return (
        torch.is_autocast_enabled(device),
        torch.get_autocast_dtype(device),
        torch.is_autocast_cache_enabled(),
    )


def _set_flags(device: str, enabled: bool, dtype: torch.dtype, cached: bool) -> None:
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_cache_enabled(cached)


class autocast_flags:
    """Autocast on or off for this thread, with the weight cache off.

    Not a generator: one that Stop leaves suspended would set its flags when it is collected, in some later cell.
    """

    __slots__ = ("_before", "_device", "_dtype", "_enabled")

    def __init__(self, device: str, enabled: bool, dtype: torch.dtype | None = None) -> None:
        self._device, self._enabled, self._dtype = device, enabled, dtype

    def __enter__(self) -> None:
        self._before = _flags_of(self._device)
        try:
            _set_flags(self._device, self._enabled, self._dtype or self._before[1], False)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        _set_flags(self._device, *self._before)


class Autocast(Part):
    """Gives autocast the plan's dtype. It is switched on for each call of a model."""

    def install(self, stack: ExitStack) -> None:
        plan = self.run.plan
        stack.callback(_set_flags, plan.device, *_flags_of(plan.device))
        _set_flags(plan.device, False, self.run.dtype, False)
