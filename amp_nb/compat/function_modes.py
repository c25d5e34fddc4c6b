"""Takes a TorchFunctionMode off torch's stack and puts it back, which its own `with` allows only in order."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from amp_nb.compat.features import Feature
from amp_nb.compat.interrupts import uninterruptible

PRIVATE_NAMES = {
    Feature.CORE: (
        "torch._C._len_torch_function_stack",
        "torch._C._get_function_stack_at",
        "torch._C._push_on_torch_function_stack",
        "torch._C._pop_torch_function_stack",
        "torch._GLOBAL_DEVICE_CONTEXT",
    )
}
_C: Any = torch._C


class TopMode(TorchFunctionMode):
    def call(self, is_on: bool, function: Callable[[], Any]) -> Any:
        """Calls a function with this mode on top of the stack, or not there. Below the user's, it has to stay."""
        count = _C._len_torch_function_stack()
        if is_on == (count > 0 and _C._get_function_stack_at(count - 1) is self):
            return function()
        try:  # Stop cannot come between a `try` or a `finally` and the first call in it
            _C._push_on_torch_function_stack(self) if is_on else _C._pop_torch_function_stack()
            return function()
        finally:
            _C._pop_torch_function_stack() if is_on else _C._push_on_torch_function_stack(self)


class CellMode(TopMode):
    """A mode that lasts for a run, and steps aside while code runs that it need not see."""

    active = False
    has_lowered = False  # whether it has run any op in 16 bits

    def start(self) -> None:
        self.active = True
        self.resume()

    def stop(self) -> None:
        self.active = False
        if not self.suspend():
            self._restack()

    def suspend(self) -> bool:
        """Returns whether to call `resume`. Below a mode of the user's, it has to stay."""
        count = _C._len_torch_function_stack()
        if not count or _C._get_function_stack_at(count - 1) is not self:
            return False
        _C._pop_torch_function_stack()
        return True

    def resume(self) -> None:
        if not _C._len_torch_function_stack() and self.active:
            _C._push_on_torch_function_stack(self)
        else:
            self._restack()

    def _restack(self) -> None:
        # Below the user's modes, so that one that is open now pops itself and not this one. Only the mode of
        # torch.set_default_device insists on the bottom place.
        modes = _modes()
        wanted = [mode for mode in modes if mode is not self]
        if self.active:
            default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
            wanted.insert(int(bool(wanted) and wanted[0] is default_device), self)
        if wanted != modes:
            _replace_modes(wanted)


def _modes() -> list[TorchFunctionMode]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


@uninterruptible
def _replace_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def drop_own_function_modes() -> None:
    """Stop can come just as a `with mode:` ends, which leaves the mode on the stack."""
    _replace_modes([mode for mode in _modes() if not type(mode).__module__.startswith("amp_nb.")])
