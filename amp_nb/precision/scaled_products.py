"""Multiplies by a frozen weight in fp16 although the input or the result lies beyond fp16's range.

The input is divided by a power of two, which rounds nothing, and the result is multiplied by it in fp32. The
gradient makes the same trip with a factor of its own. Both factors stay on the device, so nothing waits for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.autograd import under_torch_func
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.rule.table import Op

# The largest input becomes about this. Smaller ones keep their digits, and the result may be a million times larger.
PEAK = 2.0**-5
_TAKE_INPUT_THEN_WEIGHT = ("linear", "matmul", "mm", "bmm", "grouped_mm", "grouped_mm_fallback")


def _factor(values: Tensor) -> Tensor:
    peak = torch.linalg.vector_norm(values.detach(), torch.inf).float().clamp(min=1e-30)
    return torch.exp2(torch.log2(peak / PEAK).ceil())


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, factor: Tensor, gradient_factor: list[Tensor]) -> Tensor:
        ctx.gradient_factor = gradient_factor
        return (inputs.float() / factor).half()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.float() * ctx.gradient_factor[0], None, None


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, factor: Tensor, gradient_factor: list[Tensor]) -> Tensor:
        ctx.gradient_factor = gradient_factor
        return result.float() * factor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.gradient_factor[:] = [_factor(gradient)]
        return (gradient / ctx.gradient_factor[0]).half(), None, None


def scaled(multiply: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """`multiply(inputs)` in fp32, for a function that is linear in its input and has nothing else to train."""
    __tracebackhide__ = True
    factor, gradient_factor = _factor(inputs), list[Tensor]()
    return _Up.apply(multiply(_Down.apply(inputs, factor, gradient_factor)), factor, gradient_factor)


def can_scale(device: str, op: Op, args: Args, kwargs: Kwargs) -> bool:
    if op.name not in _TAKE_INPUT_THEN_WEIGHT or len(args) < 2 or kwargs.get("bias") is not None:
        return False
    is_fp16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.float16
    is_frozen = args[1].dtype is torch.float16 and not args[1].requires_grad
    return is_fp16 and is_frozen and args[0].numel() > 0 and not under_torch_func()


def scaled_product(op: Op, function: Callable[..., Tensor], args: Args, kwargs: Kwargs) -> Tensor:
    __tracebackhide__ = True
    if op.name == "linear" and len(args) > 2 and args[2] is not None:
        return scaled(lambda inputs: function(inputs, args[1]), args[0]) + args[2]
    return scaled(lambda inputs: function(inputs, *args[1:], **kwargs), args[0])
