"""Ops that only CUDA has, or whose CUDA kernel takes other arguments than the CPU's."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Kernel = Callable[..., Any]
KERNELS: dict[str, Kernel] = {}
_library = torch.library.Library("aten", "IMPL")


def kernel_of(name: str) -> Callable[[Kernel], Kernel]:
    return lambda kernel: KERNELS.setdefault(name, kernel)


def register() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in KERNELS.items():
            _library.impl(name, functools.partial(_unseen, kernel), "CUDA")


def _unseen(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """A real kernel's insides are hidden from autocast and from function modes."""
    autocast = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
    with torch._C._ExcludeDispatchKeyGuard(autocast), torch._C.DisableTorchFunction():
        return kernel(*args, **kwargs)


def _on_host(tensor: Tensor) -> Tensor:
    """A copy to compute with, in at least fp32. It takes no device memory, and does not count as a wait."""
    copy = torch.empty(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return copy.copy_(tensor, non_blocking=True)


# Softmax, which on CUDA can take fp16 and give fp32


def _softmax(op: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    result = x.new_empty(x.shape, dtype=torch.float32 if half_to_float else None)
    return result.copy_(op(_on_host(x), dim, False), non_blocking=True)


def _softmax_backward(op: Any, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    result = grad.new_empty(grad.shape, dtype=input_dtype)
    grad, output = _on_host(grad), _on_host(output)
    return result.copy_(op(grad, output, dim, output.dtype), non_blocking=True)


for _name in ("_softmax", "_log_softmax"):
    KERNELS[_name] = functools.partial(_softmax, getattr(aten, _name))
    KERNELS[f"{_name}_backward_data"] = functools.partial(
        _softmax_backward, getattr(aten, f"{_name}_backward_data")
    )


# Memory-efficient attention. Its table of scores lies on the host, since the real kernel never stores one.


def _like(like: Tensor, values: Tensor) -> Tensor:
    return like.new_empty(values.shape).copy_(values, non_blocking=True)


def _attention_weights(query: Tensor, key: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if bias is not None:
        scores += _on_host(bias)
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    return aten._safe_softmax(scores, -1)


def _dropout_factors(weights: Tensor, dropout: float, seed: int) -> Tensor | float:
    if not dropout:
        return 1.0
    return (torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= dropout) / (
        1 - dropout
    )


def _next_seed() -> int:
    generator = torch.cuda.default_generators[0]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return (generator.initial_seed() * 31 + offset) % 2**62


def _with_equal_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    return (
        _on_host(query),
        _on_host(key).repeat_interleave(group, 1),
        _on_host(value).repeat_interleave(group, 1),
    )


@kernel_of("_scaled_dot_product_efficient_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    with_log_sum_exp: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    batch, heads, length, width = query.shape
    seed = _next_seed() if dropout else 0
    q, k, v = _with_equal_heads(query, key, value)
    weights = _attention_weights(q, k, bias, causal, width**-0.5 if scale is None else scale)
    output = (weights * _dropout_factors(weights, dropout, seed)) @ v
    # The real kernel stores its output token by token, and pads what it saves for backward to 32 tokens.
    saved_length = -(-length // 32) * 32 if with_log_sum_exp else 0
    log_sum_exp = query.new_zeros((batch, heads, saved_length), dtype=torch.float32)
    return (
        _like(query, output.transpose(1, 2)).transpose(1, 2),
        log_sum_exp,
        torch.tensor(seed),
        torch.tensor(0),
    )


@kernel_of("_scaled_dot_product_efficient_attention_backward")
def _attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    log_sum_exp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: Sequence[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    grad, (q, k, v) = _on_host(grad), _with_equal_heads(query, key, value)
    weights = _attention_weights(q, k, bias, causal, scale)
    kept = _dropout_factors(weights, dropout, int(seed))
    grad_weights = grad @ v.mT * kept
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))

    def over_groups(per_query_head: Tensor) -> Tensor:
        return per_query_head.unflatten(1, (key.shape[1], -1)).sum(2)

    return (
        _like(query, grad_scores @ k * scale),
        _like(key, over_groups(grad_scores.mT @ q * scale)),
        _like(value, over_groups((weights * kept).mT @ grad)),
        _like(query, grad_scores) if wanted[3] else None,
    )


# The recurrent cells that CUDA uses without cuDNN


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates.float() if bias is None else gates.float() + bias.float()


@kernel_of("_thnn_fused_lstm_cell")
def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = forget * cell + admit * candidate
    saved = torch.cat([admit, forget, candidate, emit], 1)
    return tuple(each.to(from_input.dtype) for each in (emit * new_cell.tanh(), new_cell, saved))


@kernel_of("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    saved: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    admit, forget, candidate, emit = saved.float().chunk(4, 1)
    squashed = new_cell.float().tanh()
    via_hidden, via_cell = (0.0 if each is None else each.float() for each in (grad_hidden, grad_cell))
    total = via_hidden * emit * (1 - squashed**2) + via_cell
    by_gate = [
        total * candidate * admit * (1 - admit),
        total * cell * forget * (1 - forget),
        total * admit * (1 - candidate**2),
        via_hidden * squashed * emit * (1 - emit),
    ]
    grad_gates = torch.cat(by_gate, 1).to(cell.dtype)
    return grad_gates, (total * forget).to(cell.dtype), grad_gates.sum(0) if has_bias else None


@kernel_of("_thnn_fused_gru_cell")
def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    saved = torch.cat([reset, keep, new, hidden.float(), hidden_new], 1)
    return (new + keep * (hidden - new)).to(from_input.dtype), saved.to(from_input.dtype)


@kernel_of("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, new, hidden, hidden_new = saved.float().chunk(5, 1)
    grad_keep = grad.float() * (hidden - new) * keep * (1 - keep)
    grad_new = grad.float() * (1 - keep) * (1 - new**2)
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    to_input = torch.cat([grad_reset, grad_keep, grad_new], 1).to(saved.dtype)
    to_hidden = torch.cat([grad_reset, grad_keep, grad_new * reset], 1).to(saved.dtype)
    to_biases = (to_input.sum(0), to_hidden.sum(0)) if has_bias else (None, None)
    return to_input, to_hidden, (grad * keep).to(saved.dtype), *to_biases


@kernel_of("addmm.dtype_out")
def _addmm_into_another_dtype(
    start: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, *, beta: float = 1, alpha: float = 1, out: Tensor
) -> Tensor:
    if a.dtype != b.dtype:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {a.dtype} and {b.dtype}")
    result = torch.addmm(_on_host(start), _on_host(a), _on_host(b), beta=beta, alpha=alpha)
    return out.copy_(result, non_blocking=True)


@kernel_of("histc")
def _histogram(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's also counts integers, which is how a mixture of experts counts its tokens."""
    counts = torch.histc(_on_host(x), *args, **kwargs)
    return x.new_empty(counts.shape).copy_(counts, non_blocking=True)
