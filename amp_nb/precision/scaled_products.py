"""Multiplies by a frozen weight in fp16 although the input or the result lies beyond fp16's range.

Each row of the input is divided by a power of two, which rounds nothing, and its result is multiplied by that in
fp32. So one huge token costs the others no digits. The gradient makes the same trip with factors of its own. All
factors stay on the device, so nothing waits for it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import under_torch_func
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.rule.table import Op

# A row's largest value becomes about this. The result may then be a million times larger.
PEAK = 2.0**-5
_GROUPED = ("grouped_mm", "grouped_mm_fallback")


def _factors(values: Tensor, dim: int) -> Tensor:
    peaks = torch.linalg.vector_norm(values.detach(), torch.inf, dim, keepdim=True).float()
    return (peaks / PEAK).clamp_(min=1e-30).log2_().ceil_().exp2_()


def _divided(values: Tensor, factors: Tensor) -> Tensor:
    return (values / factors).half()


class _Down(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, factors: Tensor, gradient_factors: list[Tensor]) -> Tensor:
        ctx.gradient_factors = gradient_factors
        return _divided(inputs, factors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.gradient_factors[0], None, None


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: Tensor, factors: Tensor, gradient_factors: list[Tensor], dim: int
    ) -> Tensor:
        ctx.gradient_factors, ctx.dim = gradient_factors, dim
        return result * factors

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.gradient_factors[:] = [_factors(gradient, ctx.dim)]
        return _divided(gradient, ctx.gradient_factors[0]), None, None, None


def _scaled(multiply: Callable[[Tensor], Tensor], inputs: Tensor, dim: int = -1) -> Tensor:
    """`multiply(inputs)` in fp32, for a product that sums over `dim` and has nothing else to train."""
    factors, gradient_factors = _factors(inputs, dim), list[Tensor]()
    return _Up.apply(multiply(_Down.apply(inputs, factors, gradient_factors)), factors, gradient_factors, dim)


def is_frozen_matrix(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype is torch.float16
        and value.dim() > 1
        and not value.requires_grad
    )


def is_quantized_linear(module: nn.Module) -> bool:
    """It multiplies inside a kernel of its own, so only the whole layer can be scaled."""
    return isinstance(module, nn.Linear) and any(hasattr(x, "quant_state") for x in module.parameters(False))


def _may_scale(device: str, inputs: Tensor) -> bool:
    is_fp16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.float16
    return is_fp16 and inputs.numel() > 0 and not under_torch_func()


def _lines_up(inputs: Tensor, weight: Tensor) -> bool:
    """Whether no row of the input is broadcast, to meet several matrices."""
    return inputs.dim() > 1 and (weight.dim() == 2 or weight.shape[:-2] == inputs.shape[:-2])


def scaled_product(
    device: str, op: Op, function: Callable[..., Tensor], args: Args, kwargs: Kwargs
) -> Tensor | None:
    """None for a product that cannot be scaled."""
    has_options = any(value is not None for name, value in kwargs.items() if name != "offs")
    if len(args) < 2 or has_options or not isinstance(args[0], Tensor):
        return None
    (left, right, *rest), is_matmul = args, op.name in ("matmul", "mm", "bmm")
    if is_frozen_matrix(right) and _may_scale(device, left):
        if op.name == "linear":
            product = _scaled(lambda x: function(x, right), left)
            return product if not rest or rest[0] is None else product + rest[0]
        if (is_matmul and _lines_up(left, right)) or (op.name in _GROUPED and left.dim() == 2 < right.dim()):
            return _scaled(lambda x: function(x, right, *rest, **kwargs), left)
    elif is_matmul and is_frozen_matrix(left) and _may_scale(device, right) and _lines_up(right, left):
        return _scaled(lambda x: function(left, x), right, dim=-2)
    return None


def scaled_layer(device: str, layer: Any, call: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Calls a quantized Linear. Its bias is added afterwards, since it must not be scaled."""
    if not _may_scale(device, inputs):
        return call(inputs)
    bias = layer.bias
    try:
        layer.bias = None
        product = _scaled(call, inputs)
    finally:
        layer.bias = bias
    return product if bias is None else product + bias
