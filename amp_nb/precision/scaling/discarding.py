"""Lets a backward pass that only measures throw away each weight's gradient as soon as it is computed.

Otherwise that pass would hold a second set of gradients, on top of all the activations.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from amp_nb.compat.autograd import Graph
from amp_nb.state.containers import HALVES

LARGE = 1 << 16  # values

Gradients = tuple[Tensor | None, ...]
Observer = Callable[[Tensor], object]


@contextmanager
def discarding_gradients(graph: Graph, inputs: Iterable[object], observe: Observer) -> Iterator[None]:
    """Inside, `autograd.grad` gives None for the leaves among `inputs`, and `observe` gets their gradients.

    A 16-bit leaf that is used several times keeps its gradient, because the sum itself may overflow.
    """
    wanted = set(map(id, inputs))
    leaves_of = {node: [_leaf(child) for child, _ in node.next_functions] for node in graph.nodes}
    uses = Counter(id(leaf) for leaves in leaves_of.values() for leaf in leaves)
    with ExitStack() as stack:
        for node, leaves in leaves_of.items():
            discarded = {
                index: leaf
                for index, leaf in enumerate(leaves)
                if leaf is not None and id(leaf) in wanted
                if leaf.dtype not in HALVES or uses[id(leaf)] == 1
            }
            if discarded and _need_not_run(node, list(discarded.values())):
                stack.callback(node.register_prehook(partial(_discard_all, observe)).remove)
            elif discarded:
                stack.callback(node.register_hook(partial(_discard_some, observe, set(discarded))).remove)
        yield


def _leaf(node: Node | None) -> Tensor | None:
    return getattr(node, "variable", None)


def _need_not_run(node: Node, leaves: list[Tensor]) -> bool:
    """Whether it only widens a gradient to a large fp32 weight, or spreads it over one as an embedding does.

    Neither can overflow, so the gradient that goes into the node says enough.
    """
    is_only_use = len(leaves) == 1 and sum(child is not None for child, _ in node.next_functions) == 1
    return is_only_use and leaves[0].dtype not in HALVES and leaves[0].numel() >= LARGE


def _discard_all(observe: Observer, incoming: Gradients) -> Gradients:
    return _discard_some(observe, set(range(len(incoming))), incoming)


def _discard_some(observe: Observer, indices: set[int], gradients: Gradients, *_: Gradients) -> Gradients:
    for index in indices:
        if (gradient := gradients[index]) is not None:
            observe(gradient)
    return tuple(None if index in indices else gradient for index, gradient in enumerate(gradients))
