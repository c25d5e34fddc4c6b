"""Module calls: an outermost one runs under autocast, on whichever thread, and returns fp32."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from amp_nb.compat.autocast_blocks import own_autocast_blocks
from amp_nb.compat.autograd import in_backward
from amp_nb.compat.compiler import (
    count_dispatch_modes,
    inside_compiled_call,
    is_tracing,
    jit_trace,
    transparent,
)
from amp_nb.compat.modules import TORCHS_CALL, call_of, compiled_call_of
from amp_nb.compat.patches import Patch
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.bystanders import on_older_thread
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.logits.deferred import returned_in_fp32
from amp_nb.core.optimizers import Optimizers
from amp_nb.core.weight_cache import WeightCache
from amp_nb.state.containers import HALVES, output_in_fp32, tensors_in
from amp_nb.state.models import Model

OUTSIDE, INSIDE, PAUSED = range(3)


class _ThreadState(threading.local):
    where = OUTSIDE
    blocks = 0  # open `torch.autocast` blocks that the cell did not open itself
    frame: Any = None  # the rule's record of the running module
    # The modules that need no look from the rule, by id. None stands for all of them.
    direct: Mapping[int, Callable[[], nn.Module | None]] | None = None


THREAD = _ThreadState()
# Not torch's global module hooks: they cost 4-18%, and push every module onto its slow path.
_CALL: Patch["ModuleCalls"] = Patch(nn.Module, "__call__")


@_CALL.stand_in
@transparent
def module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or (calls := _CALL.owner) is None:
        return _CALL.original(module, *args, **kwargs)
    where = THREAD.where
    if where == INSIDE and calls.every_module.call is None:
        direct = THREAD.direct
        if direct is None or ((known := direct.get(id(module))) is not None and known() is module):
            if _CALL.original is TORCHS_CALL and compiled_call_of(module) is None:
                return call_of(module)(*args, **kwargs)  # all that torch's would do, in one frame less
            return _CALL.original(module, *args, **kwargs)
    if (
        where == PAUSED
        or inside_compiled_call()
        or torch.compiler.is_exporting()
        or ((count_dispatch_modes() or jit_trace()) and is_tracing())
    ):
        return _CALL.original(module, *args, **kwargs)
    if where == OUTSIDE:
        return calls.outermost(module, args, kwargs)
    output = (calls.every_module.call or calls.every_module.last)(module, args, kwargs)
    return output if (caller := THREAD.frame) is None else caller.receive(output, module, args, kwargs)


def plain_call(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return _CALL.original(module, *args, **kwargs)


def _leave_run_in_forked_child() -> None:
    calls = _CALL.owner
    if calls is not None and calls.casting:
        torch.set_autocast_enabled(calls.device, False)
    _CALL.owner = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_run_in_forked_child)


def without_autocast(run: Context, where: int, function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function that is no part of a forward pass, as if the thread were `where`."""
    device, earlier = run.plan.device, THREAD.where
    was_enabled = run.plan.autocast and torch.is_autocast_enabled(device)
    try:
        THREAD.where = where
        if was_enabled:
            torch.set_autocast_enabled(device, False)
        return function(*args)
    finally:
        THREAD.where = earlier
        if was_enabled:
            torch.set_autocast_enabled(device, True)


def in_users_autocast_block() -> bool:
    return own_autocast_blocks() > THREAD.blocks


class ModuleCalls(Part):
    patches = (_CALL,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.device, self.casting = run.plan.device, run.plan.autocast
        self.every_module = run.around_every_module
        self._cache, self._optimizers = run.shared(WeightCache), run.shared(Optimizers)
        self._returns_fp32 = self.casting and run.plan.request.outputs == "fp32"
        self._casts_without_weights = run.plan.request.scope != "auto"
        run.around_every_module.end_with(plain_call)
        run.around_outermost.end_with(self._through_wrappers)

    def install(self, stack: ExitStack) -> None:
        for name, value in (("where", OUTSIDE), ("blocks", own_autocast_blocks()), ("direct", None)):
            stack.callback(setattr, THREAD, name, getattr(THREAD, name))
            setattr(THREAD, name, value)

    def outermost(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        mode, frame, suspended = self.run.cell_mode, THREAD.frame, False
        try:
            THREAD.where, THREAD.frame = INSIDE, None
            suspended = mode is not None and mode.suspend()
            model = self.run.models.by_id.get(id(module))
            if model is None and in_backward():  # a hand-written Function recomputes a part of a model
                with self._autocast():
                    return self._through_wrappers(module, args, kwargs)
            if get_ident() != self.run.thread and not in_backward() and self._is_bystander(args, kwargs):
                return self._left_alone(module, args, kwargs)
            model = model or self._new_model(module)
            if model.is_transform or model.is_compiled_graph:
                with autocast_flags(self.device, False) if model.is_transform else nullcontext():
                    return self._left_alone(module, args, kwargs)
            if model.has_weights or model.is_replica or self._casts_without_weights or not self.casting:
                return self._call_model(model, module, args, kwargs)
            # A loss is no model, so its ops follow the rules of the code around it.
            if suspended and mode is not None:
                suspended = False
                mode.resume()
            THREAD.where = OUTSIDE
            return self._call(module, args, kwargs, cached=False)
        finally:
            THREAD.where, THREAD.frame = OUTSIDE, frame
            if suspended and mode is not None:
                mode.resume()

    def _call_model(self, model: Model, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        run, builds_graph, on_cell_thread = self.run, torch.is_grad_enabled(), get_ident() == self.run.thread
        # A checkpoint's second pass is no news.
        is_told = model.has_weights and not (in_backward() or run.own_work)
        self._optimizers.end_failed_steps()
        with self._autocast():
            if is_told:
                run.events.forward(module, args, kwargs)
                if (flags := (module.training, builds_graph)) != model.last_mode:
                    model.last_mode = flags
                    run.events.mode(module)
            output = self._call(module, args, kwargs, cached=is_told and on_cell_thread and self.casting)
        THREAD.where = OUTSIDE
        if is_told:
            run.events.forward_done(module, output)
        return output

    def _autocast(self) -> AbstractContextManager[None]:
        if not self.casting or in_users_autocast_block():
            return nullcontext()
        return autocast_flags(self.device, True, self.run.dtype)

    def _left_alone(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        THREAD.where = PAUSED
        return plain_call(module, args, kwargs)

    def _new_model(self, module: nn.Module) -> Model:
        model = self.run.models.add(module)
        if not model.is_compiled_graph:
            self.run.events.model(module, model)
        return model

    def _call(self, module: nn.Module, args: Args, kwargs: Kwargs, cached: bool) -> Any:
        call = self.run.around_outermost.call or self.every_module.call or self.every_module.last
        if not cached:
            output = call(module, args, kwargs)
        elif torch.is_grad_enabled():
            output = self._call_with_graph(call, module, args, kwargs)
        else:
            output = self._call_without_graph(call, module, args, kwargs)
        if not self._returns_fp32:
            return output
        if type(output) is torch.Tensor:
            return returned_in_fp32(self.run, module, output) if output.dtype in HALVES else output
        return output_in_fp32(output, (*args, *kwargs.values()), partial(returned_in_fp32, self.run, module))

    def _call_with_graph(self, call: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        first_node = self._cache.open(id(module), (args, kwargs))
        try:
            return call(module, args, kwargs)
        finally:
            if first_node is not None:
                self._cache.close(id(module), first_node)

    def _call_without_graph(self, call: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if not self._cache.open_for_decoding(module, (*args, *kwargs.values())):
            return call(module, args, kwargs)
        # As if in a block. Otherwise the end of one inside, as in a rotary embedding, would empty the cache.
        THREAD.blocks += 1
        try:
            torch.autocast_increment_nesting()
            return call(module, args, kwargs)
        finally:
            torch.autocast_decrement_nesting()
            THREAD.blocks -= 1
            self._cache.close(id(module), None)

    def _through_wrappers(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        return (self.every_module.call or self.every_module.last)(module, args, kwargs)

    def _is_bystander(self, args: Args, kwargs: Kwargs) -> bool:
        has_halves = (tensor.dtype in HALVES for tensor in tensors_in((args, kwargs)))
        return on_older_thread(self.run) and not any(has_halves)
