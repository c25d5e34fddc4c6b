"""Module calls: finds the outermost ones, which return fp32, and carries autocast into worker threads."""

import os
import threading
from contextlib import ExitStack, nullcontext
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
from amp_nb.compat.module_state import TORCHS_CALL, call_of, compiled_call_of
from amp_nb.compat.patches import Patch
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.bystanders import on_older_thread
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.weight_cache import WeightCache
from amp_nb.state.containers import HALVES, output_in_fp32, tensors_in
from amp_nb.state.models import Model

OUTSIDE, INSIDE, PAUSED = range(3)


class _ThreadState(threading.local):
    where = OUTSIDE


THREAD = _ThreadState()
# Not torch's global module hooks: they cost 4-18%, and push every module onto its slow path.
_CALL: Patch["ModuleCalls"] = Patch(nn.Module, "__call__")


@_CALL.stand_in
@transparent
def module_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if is_dynamo_compiling() or (calls := _CALL.owner) is None:
        return _CALL.original(module, *args, **kwargs)
    where = THREAD.where
    if where == INSIDE and calls.every_module.call is None and not calls.cache.checkpointing:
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
    return calls.nested(module, args, kwargs) if where == INSIDE else calls.outermost(module, args, kwargs)


def plain_call(module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    return _CALL.original(module, *args, **kwargs)


def _leave_run_in_forked_child() -> None:
    calls = _CALL.owner
    if calls is not None and calls.casting:
        torch.set_autocast_enabled(calls.device, False)
    _CALL.owner = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_run_in_forked_child)


class ModuleCalls(Part):
    patches = (_CALL,)

    def __init__(self, run: Context, cache: WeightCache) -> None:
        super().__init__(run)
        request = run.plan.request
        self.cache = cache
        self.device = run.plan.device
        self.casting = run.plan.autocast
        self.every_module = run.around_every_module
        self._returns_fp32 = self.casting and request.outputs == "fp32"
        self._only_in_modules = self.casting and request.scope == "model"
        self._starts_at_weights = self.casting and request.scope == "auto"
        run.around_every_module.end_with(plain_call)
        run.around_outermost.end_with(self._through_wrappers)

    def install(self, stack: ExitStack) -> None:
        stack.callback(setattr, THREAD, "where", THREAD.where)
        THREAD.where = OUTSIDE

    def nested(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        model = self.run.models.by_id.get(id(module))
        if model is not None:
            model.last_call_outermost = False
        return self._through_wrappers(module, args, kwargs)

    def outermost(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        run = self.run
        model = run.models.by_id.get(id(module))
        mode = run.cell_mode
        suspended = False
        try:
            THREAD.where = INSIDE
            suspended = mode is not None and mode.suspend()
            if in_backward():
                return self._recompute(model, module, args, kwargs)
            on_cell_thread = get_ident() == run.thread
            if not on_cell_thread and not self._works_for_the_cell(args, kwargs):
                THREAD.where = PAUSED
                return plain_call(module, args, kwargs)
            model = model or self._new_model(module)
            model.last_call_outermost = True
            if model.is_transform or model.is_compiled_graph:
                THREAD.where = PAUSED
                with autocast_flags(self.device, False) if model.is_transform else nullcontext():
                    return plain_call(module, args, kwargs)
            if run.recover:
                run.recover()
            if self._starts_at_weights and not (model.has_weights or model.is_replica):
                if suspended and mode is not None:
                    suspended = False
                    mode.resume()
                return self._without_weights(module, args, kwargs, on_cell_thread)
            builds_graph = torch.is_grad_enabled()
            if model.has_weights:
                for listener in run.events.forward.listeners:
                    listener(module, args, kwargs)
                if (flags := (module.training, builds_graph)) != model.last_mode and not run.own_work:
                    model.last_mode = flags
                    run.events.mode(module)
            cached = model.has_weights and builds_graph and on_cell_thread and self.casting
            if self._only_in_modules or (self.casting and not on_cell_thread):
                with autocast_flags(self.device, True, run.dtype):
                    output = self._call(module, args, kwargs, cached)
            else:
                output = self._call(module, args, kwargs, cached)
            THREAD.where = OUTSIDE
            # While the mode is off, as it would see every attribute that a listener reads.
            if model.has_weights:
                for done in run.events.forward_done.listeners:
                    done(module, output)
            return output
        finally:
            THREAD.where = OUTSIDE
            if suspended and mode is not None:
                mode.resume()

    def _without_weights(self, module: nn.Module, args: Args, kwargs: Kwargs, on_cell_thread: bool) -> Any:
        """A loss or a transform is no model, so its ops follow the rules of the code around it."""
        __tracebackhide__ = True
        THREAD.where = OUTSIDE
        if on_cell_thread or not any(tensor.dtype in HALVES for tensor in tensors_in((args, kwargs))):
            return self._call(module, args, kwargs, cached=False)
        with autocast_flags(self.device, True, self.run.dtype):
            return self._call(module, args, kwargs, cached=False)

    def _new_model(self, module: nn.Module) -> Model:
        model = self.run.models.add(module)
        if not model.is_compiled_graph:
            self.run.events.model(module, model)
        return model

    def _call(self, module: nn.Module, args: Args, kwargs: Kwargs, cached: bool) -> Any:
        __tracebackhide__ = True
        call = self.run.around_outermost.call or self.every_module.call
        first_node = self.cache.open(id(module), (args, kwargs)) if cached else None
        try:
            output = call(module, args, kwargs) if call else _CALL.original(module, *args, **kwargs)
        finally:
            if first_node is not None:
                self.cache.close(id(module), first_node)
        if not self._returns_fp32:
            return output
        if type(output) is torch.Tensor:
            return output.float() if output.dtype in HALVES else output
        return output_in_fp32(output, (*args, *kwargs.values()))

    def _recompute(self, model: Model | None, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """A checkpoint's second pass, which has to repeat the first exactly."""
        __tracebackhide__ = True
        if model is not None and model.is_compiled_graph:
            return self._through_wrappers(module, args, kwargs)
        was_outermost = model is not None and model.last_call_outermost
        is_transform = model is not None and was_outermost and model.is_transform
        # torch's checkpoint restores autocast with a block. A hand-written Function that recomputes does not.
        sets_flags = is_transform or (was_outermost and self._only_in_modules) or not own_autocast_blocks()
        with (
            autocast_flags(self.device, not is_transform, self.run.dtype)
            if sets_flags and self.casting
            else nullcontext()
        ):
            if was_outermost:
                return self._call(module, args, kwargs, cached=False)
            return self._through_wrappers(module, args, kwargs)

    def _through_wrappers(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        return (self.every_module.call or plain_call)(module, args, kwargs)

    def _works_for_the_cell(self, args: Args, kwargs: Kwargs) -> bool:
        if not on_older_thread(self.run):
            return True
        return any(tensor.dtype in HALVES for tensor in tensors_in((args, kwargs)))
