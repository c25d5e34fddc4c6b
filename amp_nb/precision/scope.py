"""Decides which ops outside a model run in 16 bits. A metric, a search or a loss must not.

A TorchFunctionMode makes that choice op by op. It slows each op, so by default it ends at the first call of a
model, unless the code outside can still meet a 16-bit tensor.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from threading import get_ident
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_parameter_registration_hook

from amp_nb.compat.compiler import (
    count_dispatch_modes,
    is_compiling,
    is_tracing,
    jit_trace,
    never_compiled,
    transparent,
)
from amp_nb.compat.function_modes import CellMode
from amp_nb.compat.patches import instead_of
from amp_nb.compat.stack import PACKAGE, caller
from amp_nb.compat.tensors import is_weight
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.module_calls import OUTSIDE, THREAD, in_users_autocast_block
from amp_nb.precision.fp32_modules import Fp32Modules
from amp_nb.precision.rule.branches import has_users_hook
from amp_nb.precision.rule.frames import Frame, Function
from amp_nb.precision.rule.ops import call_or_retry_in_fp32, run_op
from amp_nb.precision.rule.table import LAYERS, TO_NUMPY, Kind, Op, op_of
from amp_nb.precision.widening import call_in_fp32, operands_of
from amp_nb.state.containers import HALVES
from amp_nb.state.foresight import foresee
from amp_nb.state.models import Model
from amp_nb.state.sources import is_users_file

_PASSING_THROUGH = (PACKAGE, torch.__path__[0] + "/", torch.__path__[0] + "\\")
_is_users_file = lru_cache(maxsize=512)(is_users_file)


def _called_by_the_user() -> bool:
    """False for an op in a library function, such as the convolution inside torchmetrics' SSIM."""
    return _is_users_file(caller(skipping=_PASSING_THROUGH).f_code.co_filename)


class _Outside(CellMode):
    def __init__(self, run: Context) -> None:
        super().__init__()
        request, foreseen = run.plan.request, foresee(run.cell)
        self._device, self._treatment = run.plan.device, run.shared(Fp32Modules).treatment()
        self._backward = run.events.backward
        self._lowers_all = request.scope == "cell"
        # Then 16 bits spread from each weight and each 16-bit tensor, as they do under torch.autocast.
        self.follows_autocast = self._lowers_all or not request.heal or request.outputs == "raw"
        self._has_rule = request.heal and request.outputs != "raw"
        self.has_model, self.trains = foreseen.has_model, foreseen.trains
        self.keeps_autocast_on = self.follows_autocast or foreseen.compiles
        self.meets_activations = False  # any other 16-bit tensor is the user's own, and is treated as written

    @transparent
    def __torch_function__(self, function: Function, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or type(function) is MethodWrapperType:
            return function(*args, **(kwargs or {}))
        return self._call(function, args, kwargs or {})

    @never_compiled
    def _call(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        op = op_of(function)
        if op.kind in (Kind.IGNORED, Kind.VIEW) or THREAD.where != OUTSIDE or in_users_autocast_block():
            return function(*args, **kwargs)
        if op.name in TO_NUMPY and args[0].dtype is torch.bfloat16:
            return function(args[0].float(), *args[1:], **kwargs)
        operands, was_enabled = operands_of(args, kwargs), torch.is_autocast_enabled(self._device)
        has_halves = any(each.dtype in HALVES for each in operands)
        if (count_dispatch_modes() or jit_trace()) and is_tracing():
            lowers = was_enabled and is_compiling()  # a traced or exported graph outlives the cell
            has_halves = False
        else:
            lowers = self._lowers(op, operands, has_halves)
        try:
            torch.set_autocast_enabled(self._device, lowers)
            if not (has_halves or lowers) or not self._treatment.has_rule:
                return function(*args, **kwargs)
            if has_halves and self._has_rule and self.meets_activations and op.kind is not Kind.CAST:
                if op.kind is not Kind.PRODUCT:
                    return run_op(Frame(self._treatment, None), op, function, args, kwargs)
                if not lowers:
                    return call_in_fp32(self._device, op, function, args, kwargs)
            return call_or_retry_in_fp32(self._device, op, function, args, kwargs)
        finally:
            torch.set_autocast_enabled(self._device, was_enabled and self.active)

    def _lowers(self, op: Op, operands: list[Tensor], has_halves: bool) -> bool:
        if op.kind is not Kind.PRODUCT:
            return self.follows_autocast and has_halves
        has_weight = any(map(is_weight, operands))
        self.trains |= has_weight
        if self.has_model and not self.follows_autocast:
            lowers = op.name in LAYERS and any(isinstance(each, nn.Parameter) for each in operands[1:2])
        else:
            lowers_own = self._lowers_all or not (
                self.has_model or self.trains or self._backward.has_happened
            )
            lowers = has_weight or has_halves or (lowers_own and _called_by_the_user())
        self.has_lowered |= lowers
        self.meets_activations |= lowers
        return lowers


class Scope(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._mode = _Outside(run)
        self._is_wanted = run.plan.request.scope != "model"
        self._has_16_bit_weights = False
        if self._is_wanted:
            run.events.model.listen(self._new_model, Phase.SAVE)
            run.events.halves_escape.listen(self._halves_escape)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._stop)
        if self._is_wanted:
            self._start()
            torch.set_autocast_enabled(self.run.plan.device, self._mode.keeps_autocast_on)
            if not self._mode.has_model:
                stack.callback(register_module_parameter_registration_hook(self._model_is_built).remove)

    def _start(self) -> None:
        self.run.cell_mode, self._is_wanted = self._mode, True
        self._mode.start()

    def _stop(self) -> None:
        if self.run.cell_mode is not None:
            self.run.cell_mode = None
            self._mode.stop()

    @instead_of(nn.Module, "register_forward_hook", "register_forward_pre_hook", traceable=True)
    def _register_hook(self, register: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        handle = register(module, *args, **kwargs)
        if has_users_hook(module):
            self.run.shared(Fp32Modules).watch_again()
        return handle

    def _model_is_built(self, *_: object) -> None:
        self._mode.has_model = True

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if not model.has_weights or model.is_transform:
            return
        mode, plan = self._mode, self.run.plan
        mode.has_model = True
        # The cell may multiply the model's fp32 output by one of those weights.
        has_16_bits = plan.casts_weights or any(
            each.dtype in HALVES for each in islice(module.parameters(), 8)
        )
        self._has_16_bit_weights |= has_16_bits
        if mode.keeps_autocast_on or mode.meets_activations or self._has_16_bit_weights:
            self._after_this_call(self._start)
        else:
            self._after_this_call(self._retire)

    def _halves_escape(self) -> None:
        self._mode.meets_activations = True
        self.run.events.halves_escape.discard(self._halves_escape)
        self._after_this_call(self._start)

    def _retire(self) -> None:
        if not self._mode.meets_activations:
            self._is_wanted = False
            self._stop()

    def _after_this_call(self, change: Callable[[], None]) -> None:
        """The stack of modes belongs to the cell's thread, and must be as it was when a call ends."""

        def once(*_: object) -> None:
            if get_ident() == self.run.thread:
                self.run.events.forward_done.discard(once)
                if change == self._retire or self.run.cell_mode is None:
                    change()

        self.run.events.forward_done.listen(once)
