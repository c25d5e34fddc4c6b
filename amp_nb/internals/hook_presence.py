"""Tells whether a tensor or a module has gradient hooks, which torch keeps no public list of."""

import torch

PRIVATE_NAMES = (
    "torch.Tensor._backward_hooks",
    "torch.Tensor._post_accumulate_grad_hooks",
    "torch.nn.Module._get_backward_hooks",
    "torch.nn.Module._get_backward_pre_hooks",
)


def has_gradient_hooks(target: object) -> bool:
    """For a module, this covers its own parameters but not its children."""
    if isinstance(target, torch.nn.Module):
        own = (*target._get_backward_hooks(), target._get_backward_pre_hooks())
        return any(own) or any(map(has_gradient_hooks, target.parameters(recurse=False)))
    return isinstance(target, torch.Tensor) and bool(
        target._backward_hooks or target._post_accumulate_grad_hooks
    )
