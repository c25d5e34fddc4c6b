"""Private names around optimizers, weight averaging and a framework's autocast."""

from types import FrameType

import torch
from torch.optim import Optimizer

from amp_nb.compat.features import Feature, private

_WRAP_STEP = "torch.optim.Optimizer.profile_hook_step"
PRIVATE_NAMES = {
    Feature.STANDBY: (_WRAP_STEP,),
    Feature.SHORTCUTS: (
        "torch._foreach_lerp_",
        "torch.optim.Optimizer()._optimizer_step_pre_hooks",
    ),
    Feature.FRAMEWORKS: ("torch.autocast()._enabled",),
}

FOREACH_LERP = ["_foreach_lerp_"] if hasattr(torch, "_foreach_lerp_") else []
# Every optimizer step opens a profiler label, before it looks up its hooks. An (owner, attribute) pair.
LABEL_START = (torch.autograd.profiler.record_function, "__enter__")
_STEP = private(_WRAP_STEP, lambda step: step)(lambda: None).__code__


def is_step_with_closure(frame: FrameType) -> bool:
    """`frame` is the one that opens the label."""
    if frame.f_code is not _STEP:
        return False
    variables = frame.f_locals
    return any(map(callable, (*variables["args"][1:2], variables["kwargs"].get("closure"))))


def has_own_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", True))


def is_enabled(block: torch.autocast) -> bool:
    return bool(getattr(block, "_enabled", False))
