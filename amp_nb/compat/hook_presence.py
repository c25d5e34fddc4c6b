"""Tells whether a tensor or a module has gradient hooks, which torch keeps no public list of."""

import torch

from amp_nb.compat.autograd import gradient_hooks, post_accumulate_hooks
from amp_nb.compat.features import Feature, require

PRIVATE_NAMES = {
    Feature.LOSS_SCALING: (
        "torch.nn.Module._get_backward_hooks",
        "torch.nn.Module._get_backward_pre_hooks",
    ),
}


def has_gradient_hooks(target: object) -> bool:
    """For a module, this covers its own parameters but not its children."""
    if isinstance(target, torch.nn.Module):
        require(Feature.LOSS_SCALING)
        own = (*target._get_backward_hooks(), target._get_backward_pre_hooks())
        return any(own) or any(map(has_gradient_hooks, target.parameters(recurse=False)))
    return isinstance(target, torch.Tensor) and bool(gradient_hooks(target) or post_accumulate_hooks(target))
