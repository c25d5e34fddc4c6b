"""How a loss was reduced, read from its autograd graph."""

from typing import Any

from torch import Tensor

from amp_nb.compat.autograd import Graph
from amp_nb.compat.features import Feature

PRIVATE_NAMES = {
    Feature.PROCESSES: (
        "torch._C._functions.NllLossBackward0._saved_reduction",
        "torch._C._functions.NllLossBackward0._saved_total_weight",
        "torch._C._functions.NllLoss2DBackward0._saved_total_weight",
    ),
}

_MEAN, _SUM = 1, 2  # in torch's enumeration of reductions
_CROSS_ENTROPIES = ("NllLossBackward0", "NllLoss2DBackward0")
# With label smoothing, the loss is the sum of a scaled cross-entropy and of this chain.
_SMOOTHING = ("MulBackward1", "DivBackward0", "SumBackward0", "MaskedFillBackward0", "NegBackward0")


def sums_its_rows(loss: Tensor) -> bool:
    """Whether this loss, or one of its terms, was computed with reduction="sum"."""
    nodes: list[Any] = [loss.grad_fn]
    for node in nodes:
        if getattr(node, "_saved_reduction", None) == _SUM:
            return True
        if type(node).__name__.startswith(("AddBackward", "SubBackward")):
            nodes += [child for child, _ in node.next_functions]
    return type(loss.grad_fn).__name__ == "SumBackward0"


def mean_cross_entropies(graph: Graph) -> list[tuple[Any, Tensor]]:
    """In the order of their calls: the node of each one's result, and the number that it was divided by."""
    means = [
        node
        for node in graph.nodes
        if type(node).__name__ in _CROSS_ENTROPIES and node._saved_reduction == _MEAN
    ]
    smoothed = {_smoothed_by(node): node for node in graph.nodes if _adds_smoothing(node)} if means else {}
    means.sort(key=lambda node: node._sequence_nr())
    return [(smoothed.get(node, node), node._saved_total_weight) for node in means]


def _smoothed_by(addition: Any) -> Any:
    scaled = addition.next_functions[0][0]
    return scaled.next_functions[0][0] if type(scaled).__name__ == _SMOOTHING[0] else None


def _adds_smoothing(node: Any) -> bool:
    if type(node).__name__ != "AddBackward0":
        return False
    node = node.next_functions[1][0]
    for name in _SMOOTHING:
        if type(node).__name__ != name:
            return False
        node = node.next_functions[0][0]
    return True
