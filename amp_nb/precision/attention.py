"""Keeps grouped-query attention on a fused kernel where the GPU has none for it, as a T4 has not on torch 2.11.

torch would fall back to its math kernel, which computes in fp32 and keeps a score for every pair of tokens. The
memory-efficient kernel keeps none, and takes the call once each query head has a key and a value head of its own.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from amp_nb.compat.compiler import transparent
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Part

_ATTENTION: Patch["GroupedAttention"] = Patch(functional, "scaled_dot_product_attention")


@_ATTENTION.stand_in
@transparent
def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    may_repeat = kwargs.get("enable_gqa") and _ATTENTION.owner is not None and not is_dynamo_compiling()
    if may_repeat and _is_grouped(query, key, value) and _needs_equal_heads(query.device):
        heads = query.shape[1]
        key, value, kwargs["enable_gqa"] = _repeated(key, heads), _repeated(value, heads), False
    return _ATTENTION.original(query, key, value, *args, **kwargs)


def _in_torchscript(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return torch.ops.aten.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


vars(attention)["__prepare_scriptable__"] = lambda: _in_torchscript  # it cannot compile the stand-in


def _is_grouped(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Anything unusual is left to torch, and so is a mistake."""
    if not all(each.is_cuda and each.dim() == 4 and not each.is_nested for each in (query, key, value)):
        return False
    heads, groups = query.shape[1], key.shape[1]
    return 0 < groups == value.shape[1] < heads and heads % groups == 0


@cache
def _needs_equal_heads(device: torch.device) -> bool:
    """torch is asked, since the answer depends on its release as well as on the GPU."""
    query, key = (torch.empty(1, heads, 8, 64, dtype=torch.float16, device=device) for heads in (2, 1))
    grouped = cuda.SDPAParams(query, key, key, None, 0.0, False, True)
    return not (cuda.can_use_flash_attention(grouped) or cuda.can_use_efficient_attention(grouped))


def _repeated(shared: Tensor, heads: int) -> Tensor:
    batch, groups, tokens, width = shared.shape
    return shared.unsqueeze(2).expand(-1, -1, heads // groups, -1, -1).reshape(batch, heads, tokens, width)


class GroupedAttention(Part):
    patches = (_ATTENTION,)
