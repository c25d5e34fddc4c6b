"""A training framework's own autocast. Its bf16 gives way to an fp16 plan where the device only emulates bf16.

Frameworks hold on to their `torch.autocast` objects, often from an earlier cell, so these are caught as they are
entered. A block that the user wrote is never touched.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from amp_nb.compat.autocast_blocks import own_autocast_blocks
from amp_nb.compat.compiler import never_compiled, transparent
from amp_nb.compat.patches import Patch, before, instead_of
from amp_nb.compat.stack import caller, frames, module_of
from amp_nb.compat.training import is_enabled
from amp_nb.core.context import Context, Part
from amp_nb.state.containers import short_name

_LIGHTNING = {"bf16": 'precision="bf16-mixed" in Lightning', "fp16": 'precision="16-mixed" in Lightning'}
# How each package spells the setting. One that is built on another comes before it.
_SETTINGS = {
    "trl": {"bf16": "bf16=True, the default of TRL's configs", "fp16": "fp16=True in TRL's config"},
    "transformers": {name: f"{name}=True in TrainingArguments" for name in ("bf16", "fp16")},
    "lightning": _LIGHTNING,
    "lightning_fabric": _LIGHTNING,
    "pytorch_lightning": _LIGHTNING,
    "accelerate": {name: f'mixed_precision="{name}" in Accelerator' for name in ("bf16", "fp16")},
}
# Not all of transformers: a model's own block says what that model needs, and is no setting.
_CALLERS = (*(f"{name}." for name in _SETTINGS if name != "transformers"), "transformers.trainer")
_DECORATOR = torch.autocast.__module__
_WRAPS_FORWARD = "accelerate.utils.operations"

_EXIT: Patch["Frameworks"] = Patch(torch.autocast, "__exit__")
# Blocks that a framework made and the user enters, such as `fabric.autocast()`, with that framework's name.
_MADE_BY: weakref.WeakKeyDictionary[torch.autocast, str] = weakref.WeakKeyDictionary()


class _Skipped(threading.local):
    """The blocks that this thread is inside without having entered them."""

    def __init__(self) -> None:
        self.blocks: list[torch.autocast] = []


_SKIPPED = _Skipped()


@never_compiled
def _calling_framework() -> str | None:
    """The package that has called into amp_nb, if that is a framework."""
    name = module_of(frame := caller())
    if name == _DECORATOR:  # a framework also calls functions that the user has decorated
        return "accelerate" if module_of(frame.f_back) == _WRAPS_FORWARD else None
    return name.partition(".")[0] if name.startswith(_CALLERS) else None


def _setting(framework: str, dtype: torch.dtype) -> str:
    packages = {module_of(each).partition(".")[0] for each in frames()} | {framework}
    return next(spelled for name, spelled in _SETTINGS.items() if name in packages)[short_name(dtype)]


@_EXIT.stand_in
@transparent
def exit_block(self: torch.autocast, *args: Any, **kwargs: Any) -> Any:
    """Also with no owner, since a run may end inside a block that it skipped."""
    if not torch.compiler.is_dynamo_compiling() and _SKIPPED.blocks and _SKIPPED.blocks[-1] is self:
        _SKIPPED.blocks.pop()
        return False
    return _EXIT.original(self, *args, **kwargs)


def bf16_gives_way(run: Context) -> bool:
    plan = run.plan
    return run.dtype is torch.float16 and (plan.emulate or plan.runtime.support("bf16") != "native")


def overrules_plan(run: Context, model: nn.Module) -> bool:
    """Whether this call of a model runs under an autocast block that wins over the plan's."""
    if "_original_forward" in vars(model) and not bf16_gives_way(run):
        return True  # accelerate has put its block inside forward
    device = run.plan.device
    return own_autocast_blocks() > 0 and not (
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is run.dtype
    )


class Frameworks(Part):
    patches = (_EXIT,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._gives_way = bf16_gives_way(run)
        self._has_given_way = False
        self.setting = ""  # that made a framework's autocast replace the plan's

    @before(torch.autocast, "__init__")
    def _make_block(self, block: torch.autocast, *_: object, **__: object) -> None:
        if framework := _calling_framework():
            _MADE_BY[block] = framework

    @instead_of(torch.autocast, "__enter__", traceable=True)
    def _enter_block(
        self, enter: Callable[..., Any], block: torch.autocast, *args: Any, **kwargs: Any
    ) -> Any:
        framework = _MADE_BY.get(block) or _calling_framework()
        if not (framework and self._skips(block, framework)):
            return enter(block, *args, **kwargs)
        _SKIPPED.blocks.append(block)
        return block

    def _skips(self, block: torch.autocast, framework: str) -> bool:
        """Whether this block of a framework's is to do nothing, which leaves the plan's autocast in charge."""
        run, dtype = self.run, block.fast_dtype
        if block.device != run.plan.device or not is_enabled(block):
            return False
        if run.own_work and not torch.is_autocast_enabled(block.device):
            return True  # amp_nb is computing an fp32 reference
        if dtype is torch.bfloat16 and self._gives_way:
            if not self._has_given_way:
                self._has_given_way = True
                self._say_so(_setting(framework, dtype))
            return True
        if dtype is not run.dtype and not self.setting:
            self.setting = _setting(framework, dtype)
        return False

    def _say_so(self, setting: str) -> None:
        run = self.run
        scaling = "" if run.plan.loss_scale == "off" else " with loss scaling"
        runtime = run.plan.runtime
        is_native = runtime.support("bf16") == "native"
        why = "--emulate previews fp16" if is_native else f"{runtime.device_name} only emulates bf16"
        run.findings.note(
            "bf16-became-fp16",
            f"fp16{scaling} replaces the framework's bf16 ({setting}), as {why}. "
            "To keep the framework's choice, leave out %%amp.",
        )
