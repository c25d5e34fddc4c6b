"""The ops that may stay in 16 bits. Add one only if you can say why no data can make it go wrong there."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch


class Kind(Enum):
    IGNORED = auto()  # it computes nothing, or belongs to a library whose kernels choose their own dtypes
    VIEW = auto()
    LOOK_UP = auto()
    CAST = auto()
    CONSTANT = auto()
    PRODUCT = auto()
    LISTED = auto()
    UNLISTED = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each multiplies its input by a weight, which is its second operand.
LAYERS = _names("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
MATRIX_PRODUCTS = _names("matmul mm bmm addmm baddbmm einsum grouped_mm grouped_mm_fallback")
ATTENTION = _names("scaled_dot_product_attention multi_head_attention_forward")
RECURRENT = _names("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
# They choose among values, or between a value and a number.
SELECTIONS = _names("where masked_fill index_fill fill fill_diagonal pad clamp clip clamp_min clamp_max")
SELECTIONS |= _names("threshold nan_to_num")
# They overwrite a part of their first operand.
OVERWRITES = _names("setitem copy index_copy masked_scatter scatter")
ARITHMETIC = _names("add mul div pow square")
NORMS = _names("batch_norm instance_norm layer_norm group_norm rms_norm")

_TABLE = {
    Kind.IGNORED: _names("""
        size dim numel stride storage_offset len item is_contiguous is_floating_point is_complex is_nonzero
        is_pinned is_conj is_neg is_signed is_inference is_same_size is_set_to get_device element_size result_type
        requires_grad retain_grad backward record_stream pin_memory set resize resize_as format"""),
    Kind.VIEW: _names("""
        view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to
        broadcast_tensors transpose t permute movedim moveaxis swapaxes swapdims narrow select split chunk unbind
        split_with_sizes tensor_split diagonal as_strided detach contiguous clone cpu cuda"""),
    Kind.LOOK_UP: _names("getitem embedding"),
    Kind.CAST: _names("to type type_as"),
    # Noise from a normal distribution is rounded like any activation. Uniform noise would be biased.
    Kind.CONSTANT: _names("""
        zeros ones empty full eye randn zeros_like ones_like empty_like full_like randn_like
        new_zeros new_ones new_empty new_full tensor new_tensor"""),
    # Their kernels add up in fp32, and round once.
    Kind.PRODUCT: LAYERS | MATRIX_PRODUCTS | ATTENTION | RECURRENT,
    Kind.LISTED: SELECTIONS
    | OVERWRITES
    | ARITHMETIC
    | NORMS
    # They copy or compare values, and so round nothing.
    | _names("""
        cat concat concatenate stack hstack vstack roll flip repeat tile repeat_interleave tril triu unfold
        pixel_shuffle pixel_unshuffle channel_shuffle neg abs maximum minimum zero
        eq ne lt le gt ge isnan isinf isfinite""")
    # They round each result once, and it is no larger than their input.
    | _names("""
        relu relu6 leaky_relu prelu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh tanh glu softmax
        dropout dropout1d dropout2d dropout3d bernoulli normal interpolate""")
    | {
        f"{kind}_pool{dimensions}d"
        for kind in ("max", "avg", "adaptive_max", "adaptive_avg")
        for dimensions in (1, 2, 3)
    },
}
_KIND_OF = {name: kind for kind, names in _TABLE.items() for name in names}

# On these devices autocast gives them fp32 by itself, so they need no watching.
_LOSSES = _names("mse_loss l1_loss smooth_l1_loss binary_cross_entropy_with_logits")
WIDENED_BY_AUTOCAST = {
    "cpu": _LOSSES | {"cross_entropy"},
    "cuda": _LOSSES | _names("softmax log_softmax sum cumsum exp log log1p pow rsqrt softplus"),
}
# Under autocast these lower the products inside them, or end the process at a NaN, even if given only fp32.
NEVER_UNDER_AUTOCAST = _names("linalg_pinv pinverse sparse_mm sparse_addmm multinomial")

_OPERATORS = {"truediv": "div", "rmatmul": "matmul", "radd": "add", "rmul": "mul", "ipow": "pow"}
_OPERATORS |= {"multiply": "mul", "divide": "div", "true_divide": "div"}
_OTHER_OPERATORS = _names("rsub rdiv rtruediv rpow floordiv rfloordiv mod rmod")
TO_NUMPY = _names("numpy array")  # NumPy has no bfloat16
_FUNCTIONAL = ("torch.nn.functional", "torch.functional")
_NOT_OPS = ("torch.distributed", "torch.nn.init", "torch.autograd")


@dataclass(frozen=True, slots=True)
class Op:
    name: str  # the same for `a + b`, `torch.add` and `Tensor.add_`
    kind: Kind
    in_place: bool


@lru_cache(maxsize=4096)
def op_of(function: Callable[..., Any]) -> Op:
    """For a function that a TorchFunctionMode is shown."""
    spelled = getattr(function, "__name__", "").partition(".")[0]
    name = _OPERATORS.get(spelled.strip("_"), spelled.strip("_"))
    in_place = spelled in ("__setitem__", "__ipow__") or (
        spelled.endswith("_") and not spelled.endswith("__")
    )
    home = str(getattr(function, "__module__", None) or "torch")
    is_a_librarys = home.startswith(_NOT_OPS) or not home.startswith("torch") or _is_custom_op(home)
    if is_a_librarys and not name.startswith("grouped_mm"):
        return Op(name, Kind.IGNORED, in_place)
    is_aten_op = not spelled.startswith("__") and hasattr(torch.ops.aten, spelled or "?")
    computes = is_aten_op or home in _FUNCTIONAL or name in _OTHER_OPERATORS | TO_NUMPY
    return Op(name, _KIND_OF.get(name, Kind.UNLISTED if computes else Kind.IGNORED), in_place)


def _is_custom_op(home: str) -> bool:
    return home.startswith("torch._ops.") and home != "torch._ops.aten"
