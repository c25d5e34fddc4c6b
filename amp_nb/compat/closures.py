"""Tells that an optimizer step with a closure is starting, before its hooks have been looked up."""

from types import FrameType

import torch

from amp_nb.compat.features import Feature, private

_WRAP_STEP = "torch.optim.Optimizer.profile_hook_step"
PRIVATE_NAMES = {Feature.STANDBY: (_WRAP_STEP,)}

# Every step opens a profiler label first. An (owner, attribute) pair, for patching.
LABEL_START = (torch.autograd.profiler.record_function, "__enter__")
_STEP = private(_WRAP_STEP, lambda step: step)(lambda: None).__code__


def is_step_with_closure(frame: FrameType) -> bool:
    """`frame` is the one that opens the label."""
    if frame.f_code is not _STEP:
        return False
    variables = frame.f_locals
    return any(map(callable, (*variables["args"][1:2], variables["kwargs"].get("closure"))))
