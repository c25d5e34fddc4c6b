"""Private names around optimizers, weight averaging and a framework's autocast. Each has a safe fallback."""

import torch
from torch.optim import Optimizer

from amp_nb.compat.features import Feature

PRIVATE_NAMES = {
    Feature.SHORTCUTS: (
        "torch._foreach_lerp_",
        "torch.optim.Optimizer()._optimizer_step_pre_hooks",
    ),
    Feature.FRAMEWORKS: ("torch.autocast()._enabled",),
}

FOREACH_LERP = ["_foreach_lerp_"] if hasattr(torch, "_foreach_lerp_") else []


def has_own_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_step_pre_hooks", True))


def is_enabled(block: torch.autocast) -> bool:
    return bool(getattr(block, "_enabled", False))
