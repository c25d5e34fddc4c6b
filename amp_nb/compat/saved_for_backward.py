"""Which of an op's tensors autograd keeps for backward, read from the class of the op's graph node."""

from functools import cache
from typing import Any, NamedTuple

import torch

from amp_nb.compat.features import Feature

PRIVATE_NAMES = {
    Feature.MEMORY_VIEW: (
        "torch._C._functions.ReluBackward0._raw_saved_result",
        "torch._C._functions.AccumulateGrad",
        "torch._C._current_autograd_node",
        "torch.ops.aten.relu.default._schema",
    )
}


class Signature(NamedTuple):
    arguments: tuple[str, ...]
    has_derivative: bool
    saved_arguments: frozenset[str]
    saved_results: frozenset[int]


@cache
def signature_of(op: Any) -> Signature:
    schema = op._schema
    words = op.overloadpacket.__name__.removesuffix("_forward").split("_")
    node = getattr(torch._C._functions, "".join(map(str.capitalize, words)) + "Backward0", None)
    saved = {name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_")}
    results = (
        index for index, each in enumerate(schema.returns) if saved & {each.name, "result", f"result{index}"}
    )
    arguments = tuple(each.name for each in schema.arguments)
    return Signature(
        arguments, node is not None, frozenset(saved.intersection(arguments)), frozenset(results)
    )


def is_storing_gradient() -> bool:
    """Whether the backward pass is at the point of putting a gradient in a weight's `.grad`."""
    return type(torch._C._current_autograd_node()) is torch._C._functions.AccumulateGrad
