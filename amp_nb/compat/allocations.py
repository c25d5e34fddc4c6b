"""Which ops allocate memory, and which of their results become gradients."""

from typing import Any

import torch

from amp_nb.compat.features import Feature

PRIVATE_NAMES = {
    Feature.OP_VIEW: (
        "torch._C._functions.AccumulateGrad",
        "torch._C._current_autograd_node",
        "torch.ops.aten.relu.default._schema",
    )
}


def allocates(op: Any) -> bool:
    """False for a view and for an op that works in place."""
    shares_memory = any(result.alias_info is not None for result in op._schema.returns)
    return not shares_memory and op.overloadpacket.__name__ != "_unsafe_view"


def is_storing_gradient() -> bool:
    """Whether the backward pass is at the point of putting a gradient in a weight's `.grad`."""
    return type(torch._C._current_autograd_node()) is torch._C._functions.AccumulateGrad
