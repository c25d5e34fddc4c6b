"""The steps inside `loss.backward()` that are left once there is nothing to check."""

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.releases import is_tested

# An untested release may do more on the way to the engine, and another library's replacement has to be called.
_IS_KNOWN = is_tested() and torch.autograd.backward.__module__ == "torch.autograd"
_TORCHS_BACKWARD = torch.autograd.backward if _IS_KNOWN else None


def is_plain_loss(loss: Tensor) -> bool:
    return (
        type(loss) is Tensor
        and torch.autograd.backward is _TORCHS_BACKWARD
        and not (has_torch_function_unary(loss) or under_torch_func() or loss.dim())
        and loss.requires_grad
        and loss.is_floating_point()
    )


def start_backward(loss: Tensor) -> None:
    """What `loss.backward()` comes to for a plain loss."""
    __tracebackhide__ = True
    torch.autograd._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
