"""Runs chosen modules in fp32: whole, or only their own ops with their children still in 16 bits."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from amp_nb.compat.autocast_blocks import own_autocast_blocks
from amp_nb.compat.autograd import in_backward
from amp_nb.compat.replicas import identity
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.widening import call_widened
from amp_nb.state.containers import HALVES, map_tensors, to_fp32


class Fp32(IntEnum):
    """How much of a module runs in fp32."""

    OWN_OPS = 1
    WHOLE = 2


Choices = dict[nn.Module, Fp32]


class _Caller(threading.local):
    """Set while a module's own ops run in fp32: the autocast dtype to go back to, and the open blocks."""

    paused: tuple[torch.dtype, int] | None = None


class _WidenWeights(TorchFunctionMode):
    """Lets a module whose weights have 16 bits compute in fp32, with no lasting copy of them."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        __tracebackhide__ = True
        if torch.is_autocast_enabled(self._device):  # in a child that is back in 16 bits
            return function(*args, **(kwargs or {}))
        return call_widened(function, args, kwargs or {})


def _is_stateful(value: Any) -> bool:
    return (
        hasattr(value, "__dict__")
        and callable(getattr(value, "update", None))
        and not isinstance(value, dict)
    )


def call_in_fp32(device: str, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
    """The output stays in fp32, since it may hold the very values that 16 bits cannot."""
    __tracebackhide__ = True
    # An object such as a key-value cache is updated in place, so it must not be copied.
    stateful = tuple(each for each in (*args, *kwargs.values()) if _is_stateful(each))
    args, kwargs = map_tensors((args, kwargs), to_fp32, stateful)
    is_narrow = any(weight.dtype in HALVES for weight in module.parameters(recurse=False))
    with autocast_flags(device, False), _WidenWeights(device) if is_narrow else nullcontext():
        return proceed(module, args, kwargs)


def _expanded(choices: Choices) -> Iterator[tuple[nn.Module, Fp32]]:
    """Each module that a choice covers, with the whole ones last."""
    for module, level in sorted(choices.items(), key=lambda choice: choice[1]):
        yield from ((each, level) for each in (module.modules() if level is Fp32.WHOLE else [module]))


class Fp32Modules:
    """The modules of a run that are in fp32, by the user's options and by cures."""

    def __init__(self, run: Context) -> None:
        self._run, self._device = run, run.plan.device
        self._chosen: dict[int, Fp32] = {}  # by the id of a module's identity
        self._on_trial: dict[int, Fp32] = {}
        self._is_needed = False
        self._caller = _Caller()
        self._resumed: dict[int, torch.dtype] = {}  # the children that went back to 16 bits, for recomputing

    def level_of(self, module: nn.Module) -> Fp32 | None:
        return self._chosen.get(id(identity(module)))

    def add(self, choices: Choices) -> None:
        """With no choices, it gets ready for those that are added in the middle of a call."""
        for module, level in _expanded(choices):
            key = id(identity(module))
            if key not in self._chosen:
                weakref.finalize(identity(module), self._chosen.pop, key, None)
            self._chosen[key] = max(level, self._chosen.get(key, level))
        self._is_needed = True
        self._run.around_every_module.add(self._call, innermost=True)

    @contextmanager
    def trying(self, choices: Choices) -> Iterator[None]:
        try:
            self._on_trial = {id(identity(module)): level for module, level in _expanded(choices)}
            self._run.around_every_module.add(self._call, innermost=True)
            yield
        finally:
            self._on_trial = {}
            if not self._is_needed:
                self._run.around_every_module.discard(self._call)

    def _call(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        __tracebackhide__ = True
        key, paused = id(identity(module)), self._caller.paused
        level = max(self._chosen.get(key, 0), self._on_trial.get(key, 0)) or None
        if level is None and paused is None:
            if not (self._resumed and key in self._resumed and in_backward()):
                return proceed(module, args, kwargs)
            paused = self._resumed[key], own_autocast_blocks()
        # A torch.autocast block that the parent opened itself has the last word on its children.
        resumes = paused[0] if paused is not None and paused[1] == own_autocast_blocks() else None
        before = self._caller.paused
        try:
            self._caller.paused = None
            if level is not None:
                if level == Fp32.OWN_OPS and (resumes or torch.is_autocast_enabled(self._device)):
                    self._caller.paused = (
                        resumes or torch.get_autocast_dtype(self._device),
                        own_autocast_blocks(),
                    )
                return call_in_fp32(self._device, module, args, kwargs, proceed)
            if resumes is None:
                return proceed(module, args, kwargs)
            if not self._run.own_work:
                self._resumed[key] = resumes
            with autocast_flags(self._device, True, resumes):
                return to_fp32(proceed(module, args, kwargs), (*args, *kwargs.values()))
        finally:
            self._caller.paused = before
