"""Decides how each module call runs: watched by the rule, left alone, or in fp32 by an option or a cure.

A module is watched op by op the first time. If it used only listed ops it is *clean*, and costs nothing from
then on. Any other stays watched, and is reported as *protected*.
"""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.compiler import is_compiled
from amp_nb.compat.modules import identity, parameters_of
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.module_calls import INSIDE, THREAD, plain_call
from amp_nb.precision.rule.branches import has_users_hook, is_all_library, may_run_other_ops
from amp_nb.precision.rule.frames import Choices, Clean, Fp32, Frame, Origin, Treatment, widened
from amp_nb.precision.rule.ops import OpMode, run_op
from amp_nb.precision.rule.protected import ProtectedModules
from amp_nb.precision.rule.stored import StoredState
from amp_nb.precision.scaled_products import is_quantized_linear, scaled_layer
from amp_nb.state.containers import HALVES

MODE = OpMode()
MAX_KINDS = 256
_NONE: Clean = {}
_SCRIPTED = getattr(torch.jit, "ScriptModule", ())


def _expanded(choices: Choices) -> Iterator[tuple[nn.Module, Fp32]]:
    for module, level in choices.items():
        yield from ((each, level) for each in (module.modules() if level is Fp32.WHOLE else [module]))


def _kind_of_call(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[object, ...]:
    """A model may take other branches in another mode, with other arguments, or for an input twice as large."""
    values = (*args, *kwargs.values())
    size = next((each.numel().bit_length() for each in values if isinstance(each, Tensor)), None)
    types = (each.dtype if isinstance(each, Tensor) else type(each) for each in values)
    return module.training, torch.is_grad_enabled(), size, *kwargs, *types


def _is_called_by_a_solver(args: Args) -> bool:
    """One that adapts its steps would take rounding for error, and shorten them without end."""
    return (
        len(args) == 2 and isinstance(args[0], Tensor) and not args[0].dim() and args[0].is_floating_point()
    )


def is_out_of_reach(module: nn.Module, treatment: Treatment) -> bool:
    return (treatment.compiles and is_compiled(module)) or isinstance(module, _SCRIPTED)


class Fp32Modules(Part):
    """Get it with `run.shared`."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._device, self._has_rule = run.plan.device, run.plan.request.heal
        self._levels: dict[int, Fp32] = {}  # by the id of a module's identity
        self._clean: dict[tuple[int, Hashable], Clean] = {}  # by a model's id and the kind of call
        self._recalls = True  # what earlier cells found clean
        self._stored, self.protected = StoredState(), ProtectedModules(run)
        # Models that a cure took out of a graph.
        self.uncompiled: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        if run.plan.autocast:
            run.around_every_module.end_with(self.call)

    @property
    def has_choices(self) -> bool:
        return bool(self._levels)

    def level_of(self, module: nn.Module) -> Fp32 | None:
        return self._levels.get(id(identity(module)))

    def add(self, choices: Choices, to_running_call: bool = False) -> None:
        if not to_running_call:  # a checkpoint that has run already keeps the old ones
            self._levels = dict(self._levels)
        for module, level in _expanded(choices):
            key = id(identity(module))
            if key not in self._levels:
                weakref.finalize(identity(module), _forget, weakref.ref(self), key)
            self._levels[key] = max(level, self._levels.get(key, level))
        self.watch_again()

    def watch_again(self) -> None:
        self._clean, self._recalls = {}, False

    def treatment(self, on_trial: Choices | None = None, dtype: torch.dtype | None = None) -> Treatment:
        """One that watches every module and learns nothing."""
        levels = self._levels
        if on_trial:
            levels = dict(levels)
            for module, level in _expanded(on_trial):
                levels[id(identity(module))] = max(level, levels.get(id(identity(module)), level))
        return Treatment(self._device, dtype or self.run.dtype, levels, self._has_rule, run_op)

    def call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        caller: Frame | None = THREAD.frame
        if THREAD.where != INSIDE:  # a module without weights, outside any model
            return self._call_outside(module, args, kwargs)
        if caller is None:
            return self._call_model(module, args, kwargs)
        return self._call_module(caller.treatment, caller.level, module, args, kwargs)

    def _call_outside(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if self._levels and self.level_of(module):
            args, kwargs = widened((args, kwargs), args, kwargs)
            with autocast_flags(self._device, False):
                return plain_call(module, args, kwargs)
        return plain_call(module, args, kwargs)

    def _call_model(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        treatment = self.treatment(dtype=torch.get_autocast_dtype(self._device))
        treatment.has_rule &= torch.is_autocast_enabled(self._device) and treatment.dtype in HALVES
        treatment.learns = treatment.has_rule and not in_backward()
        if treatment.learns:
            treatment.clean = self._clean_for(module, (treatment.dtype, _kind_of_call(module, args, kwargs)))
        try:
            if module not in self.uncompiled:
                return self._call_module(treatment, None, module, args, kwargs)
            treatment.compiles = False
            with torch.compiler.set_stance("force_eager"):
                return self._call_module(treatment, None, module, args, kwargs)
        finally:
            if treatment.learns:
                self._conclude_call(module, treatment)

    def _conclude_call(self, model: nn.Module, treatment: Treatment) -> None:
        treatment.learns = False  # a checkpoint may recompute under it
        while treatment.candidates:
            if not self.protected.has(module := treatment.candidates.pop()):
                treatment.clean[id(module)] = weakref.ref(module)
        if self.protected.has_news:
            self.protected.name_those_in(model)

    def _clean_for(self, model: nn.Module, kind: Hashable) -> Clean:
        clean = self._clean.get((id(model), kind))
        if clean is None:
            if len(self._clean) > MAX_KINDS:
                self._clean = {}
            models, clean = self.run.models, {}
            # The user may have edited a function that their own forward calls.
            if (
                self._recalls
                and models.by_id[id(model)].has_weights
                and models.recalled(model, is_all_library)
            ):
                clean = models.learnt(model).setdefault((Fp32Modules, self.run.plan.precision, kind), clean)
            self._clean[id(model), kind] = clean
        return clean

    def _call_module(
        self, treatment: Treatment, callers_level: Fp32 | None, module: nn.Module, args: Args, kwargs: Kwargs
    ) -> Any:
        level = treatment.levels.get(id(identity(module))) if treatment.levels else None
        if callers_level is Fp32.WHOLE or level is Fp32.WHOLE:
            with autocast_flags(self._device, False) if callers_level is not Fp32.WHOLE else nullcontext():
                return self._call_in_fp32(Frame(treatment, module, Fp32.WHOLE), module, args, kwargs)
        if level is not None:
            return self._call_in_fp32(Frame(treatment, module, level), module, args, kwargs)
        known = treatment.clean.get(id(module))
        if known is not None and known() is module:
            return in_frame(Frame(treatment, None), plain_call, module, args, kwargs)
        if is_out_of_reach(module, treatment):
            if treatment.learns:
                self.protected.note_out_of_reach(module)
            treatment = replace(treatment, levels={}, has_rule=False)
        if not treatment.has_rule:
            watched = module if treatment.is_replay else None
            return in_frame(Frame(treatment, watched), plain_call, module, args, kwargs)
        if not _is_called_by_a_solver(args):
            return self._watch(Frame(treatment, module), module, args, kwargs)
        if treatment.learns:
            self.protected.note(module, ["called as f(t, y), as by an ODE solver"])
        with autocast_flags(self._device, False):
            return self._call_in_fp32(Frame(treatment, module, Fp32.WHOLE), module, args, kwargs)

    def _watch(self, frame: Frame, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if args and type(args[0]) is Tensor and parameters_of(module):
            frame.set_origin(args[0], Origin.ACTIVATION)
        may_store = frame.treatment.learns and self._stored.before_call(module)
        output = in_frame(frame, plain_call, module, args, kwargs)
        if not frame.treatment.learns:
            return output
        if may_store and self._stored.after_call(module):
            frame.reasons["stored state"] = None
            if self._stored.holds_halves(module):
                self.run.events.halves_escape()
        if has_users_hook(module):
            self.run.events.halves_escape()
        if frame.reasons:
            self.protected.note(module, frame.reasons)
        elif not (frame.stays_watched or may_run_other_ops(module)):
            frame.treatment.candidates.append(module)
        return output

    def _call_in_fp32(self, frame: Frame, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """The output stays in fp32, since it may hold the very values that 16 bits cannot."""
        if is_out_of_reach(module, frame.treatment) and not frame.treatment.is_replay:
            frame.module = None
        args, kwargs = widened((args, kwargs), args, kwargs)
        if frame.level is Fp32.VALUES and args and is_quantized_linear(module):
            arguments = self._device, module, lambda x: plain_call(module, (x,), {}), args[0]
            return in_frame(Frame(frame.treatment, None), scaled_layer, *arguments)
        return in_frame(frame, plain_call, module, args, kwargs)

    def install(self, stack: ExitStack) -> None:
        stack.callback(setattr, THREAD, "frame", THREAD.frame)
        THREAD.frame = None

    def restore(self) -> None:
        self._stored.finish()

    def conclude(self, error: BaseException | None) -> None:
        self.protected.conclude()

    def frame(self) -> dict[str, Any]:
        return {"protected": self.protected.listed()}


def in_frame(frame: Frame | None, function: Any, *arguments: Any) -> Any:
    """Calls a function with this as the thread's frame, and with the op mode on only if the frame is watched."""
    earlier, direct = THREAD.frame, THREAD.direct
    is_watched = frame is not None and frame.module is not None
    try:
        THREAD.frame = frame
        if frame is None or is_watched:
            THREAD.direct = _NONE
        elif frame.treatment.has_rule:
            THREAD.direct = frame.treatment.clean
        else:
            THREAD.direct = _NONE if frame.treatment.levels or frame.treatment.is_replay else None
        return MODE.call(is_watched, partial(function, *arguments))
    finally:
        THREAD.frame, THREAD.direct = earlier, direct


def _forget(owner: "weakref.ref[Fp32Modules]", key: int) -> None:
    if (modules := owner()) is not None:
        modules._levels.pop(key, None)
