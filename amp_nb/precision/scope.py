"""Decides which ops outside a model autocast may lower: 16 bits start at a weight.

Autocast stays on for the cell, and a TorchFunctionMode switches it off for each op that has neither a weight
nor a 16-bit tensor among its operands. So a metric, a search or a library's preprocessing stays in fp32.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import lru_cache
from types import FrameType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from amp_nb.compat.autocast_blocks import own_autocast_blocks
from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.compiler import (
    count_dispatch_modes,
    is_compiling,
    is_tracing,
    jit_trace,
    never_compiled,
    transparent,
)
from amp_nb.compat.dispatch import may_be_recomputed
from amp_nb.compat.function_modes import CellMode, count_function_modes, is_weight
from amp_nb.compat.patches import Setting
from amp_nb.core.context import Context, Part
from amp_nb.core.module_calls import OUTSIDE, THREAD
from amp_nb.state.containers import HALVES
from amp_nb.state.model_code import may_run_a_model
from amp_nb.state.models import Model
from amp_nb.state.sources import PACKAGE, is_users_file

_PASSING_THROUGH = (PACKAGE, torch.__path__[0] + "/", torch.__path__[0] + "\\")
_MODE = Setting("a TorchFunctionMode", count_function_modes)
# What a loop calls in every step. Autocast lowers none of it, so these skip the look at their operands.
_NEVER_LOWERED = frozenset(
    [getattr(functional, name) for name in ("cross_entropy", "mse_loss", "nll_loss", "l1_loss")]
    + [
        getattr(Tensor, name)
        for name in ("item", "to", "detach", "mean", "sum", "add", "mul", "div", "argmax")
    ]
    + [Tensor.__getitem__, functional.binary_cross_entropy]  # the last needs its repair, which autocast calls
)


def _starts_16_bits(operands: Iterable[Any]) -> bool:
    for each in operands:
        if isinstance(each, Tensor):
            if each.dtype in HALVES or is_weight(each):
                return True
        elif type(each) in (list, tuple) and each and isinstance(each[0], Tensor) and _starts_16_bits(each):
            return True
    return False


_is_users_file = lru_cache(maxsize=512)(is_users_file)


def _called_by_the_user() -> bool:
    """False for an op in a library function, such as the convolution inside torchmetrics' SSIM."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_PASSING_THROUGH):
        frame = frame.f_back
    return frame is None or _is_users_file(frame.f_code.co_filename)


class _StartAtWeights(CellMode):
    def __init__(self, device: str, casts_own_products: bool) -> None:
        super().__init__()
        self.device = device
        self.casts_own_products = casts_own_products  # those that the user wrote, even with no weight

    @transparent
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if (
            is_dynamo_compiling()
            or type(function) is MethodWrapperType  # it reads or sets an attribute such as .grad
            or function in _NEVER_LOWERED
            or self._may_cast(args, kwargs)
        ):
            return function(*args, **kwargs)
        try:
            torch.set_autocast_enabled(self.device, False)
            return function(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(self.device, self.active)

    @never_compiled
    def _may_cast(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if THREAD.where != OUTSIDE or not torch.is_autocast_enabled(self.device) or own_autocast_blocks():
            return True
        if (count_dispatch_modes() or jit_trace()) and is_tracing():
            return is_compiling()  # a traced or exported graph outlives the cell, so it gets no cast
        if _starts_16_bits(args) or (
            kwargs and (kwargs.get("dtype") in HALVES or _starts_16_bits(kwargs.values()))
        ):
            return True
        # A checkpoint is recomputed in backward, where this mode is not active, and both passes must agree.
        return may_be_recomputed() or (self.casts_own_products and _called_by_the_user())


class Scope(Part):
    """--scope auto and --scope cell. They differ in the user's own products that have no weight."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        is_auto = run.plan.request.scope == "auto"
        self._mode = _StartAtWeights(run.plan.device, not (is_auto and may_run_a_model(run.cell)))
        run.cell_mode = self._mode
        if is_auto and self._mode.casts_own_products:
            run.events.model.listen(self._new_model)
            run.events.backward.listen(self._backward)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._mode.stop)
        self._mode.start()

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights:
            self._has_a_model()

    def _backward(self, call: BackwardCall) -> None:
        self._has_a_model()

    def _has_a_model(self) -> None:
        self._mode.casts_own_products = False
        self.run.events.model.discard(self._new_model)
        self.run.events.backward.discard(self._backward)
