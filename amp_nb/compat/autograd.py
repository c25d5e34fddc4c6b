"""The autograd engine's entry point, its graph, and the places where it keeps hooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from amp_nb.compat.features import Feature, private

PRIVATE_NAMES = {
    Feature.CORE: (
        "torch.autograd._engine_run_backward",
        "torch.utils.checkpoint._checkpoint_without_reentrant_generator",
        "torch._C._current_graph_task_id",
        "torch._C._is_fwd_grad_enabled",
        "torch._C._autograd._push_saved_tensors_default_hooks",
        "torch._C._autograd._pop_saved_tensors_default_hooks",
        "torch._C._autograd._top_saved_tensors_default_hooks",
        "torch._C._autograd._saved_tensors_hooks_is_enabled",
        "torch._C._are_functorch_transforms_active",
        "torch._C._autograd._get_sequence_nr",
        "torch._C._functorch.is_legacy_batchedtensor",
        "torch._C._functions.AccumulateGrad",
        "torch._C._functions.AccumulateGrad._sequence_nr",
        "torch.Tensor._backward_hooks",
        "torch.Tensor._post_accumulate_grad_hooks",
    ),
    Feature.LOSS_SCALING: (
        "torch.nn.Module._get_backward_hooks",
        "torch.nn.Module._get_backward_pre_hooks",
        "torch.autograd.function.FunctionMeta()._forward_cls",
        "torch._functorch.eager_transforms.grad_increment_nesting",
    ),
    Feature.OP_VIEW: ("torch._C._functions.MulBackward0._raw_saved_self", "torch._C._current_autograd_node"),
    Feature.DIAGNOSIS: ("torch._C._current_autograd_node",),
}

# (owner, attribute) pairs, for patching.
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
REENTRANT_CHECKPOINT = (torch.utils.checkpoint.CheckpointFunction, "forward")
_SET_UP = "_checkpoint_without_reentrant_generator"  # newer releases call its `_impl` instead
CHECKPOINT_SET_UP = (
    torch.utils.checkpoint,
    f"{_SET_UP}_impl" if hasattr(torch.utils.checkpoint, f"{_SET_UP}_impl") else _SET_UP,
)
MODULE_BACKWARD_HOOKS = ("_get_backward_hooks", "_get_backward_pre_hooks")  # methods of nn.Module
# The context in which torch.func's grad, vjp and jacrev call their function.
GRAD_TRANSFORM = (private("torch._functorch.eager_transforms", torch.func), "grad_increment_nesting")

_AccumulateGrad = private("torch._C._functions.AccumulateGrad")
_running_pass = private("torch._C._current_graph_task_id")
Engine = Callable[..., Any]
Hooks = dict[int, Callable[..., Any]]

gradient_hooks: Callable[[torch.Tensor], Hooks | None] = attrgetter("_backward_hooks")
post_accumulate_hooks: Callable[[torch.Tensor], Hooks | None] = attrgetter("_post_accumulate_grad_hooks")
under_torch_func: Callable[[], bool] = private("torch._C._are_functorch_transforms_active")
_is_batched = private("torch._C._functorch.is_legacy_batchedtensor")
next_node_number: Callable[[], int] = private("torch._C._autograd._get_sequence_nr")


_has_forward_mode = private("torch._C._is_fwd_grad_enabled")
_push_hooks, _pop_hooks, _top_hooks = (
    private(f"torch._C._autograd._{verb}_saved_tensors_default_hooks") for verb in ("push", "pop", "top")
)
_allows_hooks = private("torch._C._autograd._saved_tensors_hooks_is_enabled")


def in_backward() -> bool:
    return _running_pass() != -1


def running_node_number() -> int | None:
    """The sequence number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_storing_gradient() -> bool:
    """Whether the backward pass is at the point of putting a gradient in a weight's `.grad`."""
    return type(torch._C._current_autograd_node()) is _AccumulateGrad


def may_be_recomputed() -> bool:
    """True inside activation checkpointing, where a second pass must give the dtypes of the first."""
    return _top_hooks(False) is not None


def in_custom_function() -> bool:
    """Whether a custom Function's forward is running. Inference mode hides that."""
    return not _has_forward_mode() and not torch.is_inference_mode_enabled()


def can_save_as() -> bool:
    return torch.is_grad_enabled() and _allows_hooks() and not under_torch_func()


def call_saving_as(
    smaller: Callable[[torch.Tensor], tuple[torch.Tensor, Callable[..., Any]] | None], call: Callable[[], Any]
) -> Any:
    """For a tensor that `call` saves for backward, `smaller` may give another, and a way back from that one.

    Hooks that are in place already, such as a checkpoint's, get what is saved.
    """
    outer_pack, outer_unpack = _top_hooks(False) or (_unchanged, _unchanged)

    def pack(tensor: torch.Tensor) -> tuple[Any, Callable[..., Any]]:
        kept, way_back = smaller(tensor) or (tensor, _unchanged)
        return outer_pack(kept.detach()), way_back

    try:
        _push_hooks(pack, lambda packed: packed[1](outer_unpack(packed[0])))
        return call()
    finally:
        _pop_hooks()


def call_keeping_saved(kept: list[torch.Tensor], call: Callable[[], Any]) -> Any:
    """Inside a checkpoint: `kept` gets what `call` saves for backward, which is recomputed only if you empty it."""
    outer_pack, outer_unpack = _top_hooks(False)

    def pack(tensor: torch.Tensor) -> tuple[Any, int]:
        kept.append(tensor.detach())
        return outer_pack(tensor), len(kept) - 1

    try:
        _push_hooks(pack, lambda packed: kept[packed[1]] if kept else outer_unpack(packed[0]))
        return call()
    finally:
        _pop_hooks()


def _unchanged(value: Any) -> Any:
    return value


@dataclass(slots=True)
class BackwardCall:
    """One request to the autograd engine: `backward` accumulates, and `autograd.grad` does not."""

    outputs: Sequence[Any]
    seeds: Sequence[torch.Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    allow_unreachable: bool
    accumulate_grad: bool
    other_args: tuple[Any, ...] = ()  # those that a newer torch has added, which are passed on unread
    other_kwargs: Mapping[str, Any] = field(default_factory=dict)
    unscaled_loss: torch.Tensor | None = None  # what the cell gave its own GradScaler
    loss_value: float | None = None  # once a listener has read it, so that no other has to

    @classmethod
    def from_engine_arguments(
        cls,
        outputs: Sequence[Any],
        seeds: Sequence[torch.Tensor | None],
        retain_graph: bool,
        create_graph: bool,
        inputs: Sequence[Any],
        /,
        allow_unreachable: bool,
        accumulate_grad: bool,
        *others: Any,
        **keywords: Any,
    ) -> "BackwardCall":
        known = outputs, seeds, retain_graph, create_graph, inputs, allow_unreachable, accumulate_grad
        return cls(*known, others, keywords)

    def run(self, engine: Engine, seeds: Sequence[torch.Tensor | None] | None = None) -> Any:
        return engine(
            self.outputs,
            self.seeds if seeds is None else tuple(seeds),
            self.retain_graph,
            self.create_graph,
            self.inputs,
            self.allow_unreachable,
            self.accumulate_grad,
            *self.other_args,
            **self.other_kwargs,
        )

    def is_batched(self) -> bool:
        """Whether it runs under vmap, where no value can be read."""
        return any(_is_batched(seed) for seed in self.seeds if seed is not None)

    def roots(self) -> list[Node]:
        return [node_of(output) for output in self.outputs if getattr(output, "requires_grad", True)]


def node_of(output: Any) -> Node:
    if isinstance(output, torch.Tensor):
        return output.grad_fn or torch.autograd.graph.get_gradient_edge(output).node
    return output.node


@dataclass(slots=True)
class Graph:
    nodes: set[Any]
    leaves: list[torch.Tensor]
    functions: list[Any]  # the nodes whose backward is written in Python


def walk(roots: Iterable[Any]) -> Graph:
    seen = set(roots)
    stack, leaves, functions = list(seen), [], []
    for node in stack:
        if (kind := type(node)) is _AccumulateGrad:
            leaves.append(node.variable)
            continue
        if issubclass(kind, BackwardCFunction):
            functions.append(node)
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    return Graph(seen, leaves, functions)


def descends_from(tensors: Iterable[torch.Tensor], numbers: range, limit: int = 200) -> bool:
    """Whether any tensor was computed from a graph node with one of these sequence numbers."""
    stack: list[Any] = [tensor.grad_fn for tensor in tensors]
    for node in stack:
        if node is None or type(node) is _AccumulateGrad or node._sequence_nr() < numbers.start:
            continue
        if node._sequence_nr() in numbers:
            return True
        if len(stack) < limit:
            stack += [child for child, _ in node.next_functions]
    return False


@cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """What a node keeps for backward. Reading it runs unpack hooks, so the caller rules those out."""
    kind: Any = type(node)
    for name in ["saved_tensors"] if issubclass(kind, BackwardCFunction) else _saved_names(kind):
        try:
            value = getattr(node, name)
        except RuntimeError:  # freed or modified: backward itself will say so
            continue
        yield from (
            t for t in (value if isinstance(value, tuple) else [value]) if isinstance(t, torch.Tensor)
        )


def holds_activations(tensor: torch.Tensor, limit: int = 200) -> bool:
    """False for a tensor with no graph, and for one whose graph a backward pass has emptied."""
    nodes: list[Any] = [tensor.grad_fn]
    for node in filter(None, nodes):
        if any(True for _ in saved_tensors(node)):
            return True
        if len(nodes) < limit:
            nodes += [child for child, _ in node.next_functions]
    return False


def function_class(node: Any) -> Any:
    return node._forward_cls
