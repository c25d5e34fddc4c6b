"""Backward passes inside a replay, and the modules whose gradients no loss scale can fit into fp16."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import node_of, walk
from amp_nb.core.events import Args, Kwargs
from amp_nb.diagnose.large_values import COMPUTE_NOTHING, Large
from amp_nb.diagnose.replay import Replay
from amp_nb.precision.rule.frames import Frame, Function
from amp_nb.precision.rule.ops import run_op
from amp_nb.precision.rule.table import Kind, Op
from amp_nb.precision.scaling.discarding import discarding_gradients
from amp_nb.precision.scaling.gradients import largest, peak
from amp_nb.precision.widening import operands_of
from amp_nb.state.containers import floats_in

# Of the gradients of a mean loss. The first needs a loss scale under 1, at which the smaller gradients underflow.
# Once all above the second are out of fp16, a scale in the hundreds fits.
TOO_LARGE, LARGE = 2.0**12, 2.0**4
USUAL_LOSS = 16.0


def backward(outputs: list[Tensor], seeds: list[Tensor]) -> Sequence[Tensor | None]:
    """Returns the leaves' gradients, or only their peaks. No `.grad` changes, also of a leaf outside the model."""
    graph, peaks = walk(map(node_of, outputs)), list[Tensor]()
    with discarding_gradients(graph, graph.leaves, lambda gradient: peaks.append(peak(gradient))):
        if not graph.functions:
            kept = torch.autograd.grad(outputs, graph.leaves, seeds, retain_graph=True, allow_unused=True)
            return [*kept, *peaks]
        earlier = [leaf.grad for leaf in graph.leaves]  # a re-entrant checkpoint refuses autograd.grad
        try:
            for leaf in graph.leaves:
                leaf.grad = None
            torch.autograd.backward(outputs, seeds, retain_graph=True)
            return [*(leaf.grad for leaf in graph.leaves), *peaks]
        finally:
            for leaf, gradient in zip(graph.leaves, earlier, strict=True):
                leaf.grad = gradient


def of_a_mean_loss(output: object, scale: float = 1.0) -> Sequence[Tensor | None]:
    """The cell's loss cannot be replayed, so this stands in for it."""
    outputs = [each for each in floats_in(output) if each.requires_grad]
    return backward(outputs, [_seed(each.detach(), scale) for each in outputs]) if outputs else ()


def _seed(output: Tensor, scale: float) -> Tensor:
    """One value in each row, as a label picks one. An even seed would vanish in a softmax."""
    if output.numel() == 1:  # the model's own loss. If that is huge, a low loss scale is right for it.
        return scale / (output.abs() / USUAL_LOSS).clamp(min=1)
    seed = output.new_zeros(output.shape)
    rows = seed.view(-1, output.shape[-1] if output.dim() > 1 else 1)
    columns = torch.arange(len(rows), device=seed.device)[:, None] % rows.shape[1]
    rows.scatter_(1, columns, (torch.linspace(0.5, 1, len(rows))[:, None] * scale / len(rows)).to(seed))
    return seed


class LargeGradients:
    """A pass in fp16 shows which ops have fp16 gradients, and one in fp32 how large those really are."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._in_fp16: set[tuple[nn.Module, str]] = set()  # modules, with the names of their ops
        self._peaks: list[tuple[nn.Module, Tensor]] = []

    def look(self, dtype: torch.dtype) -> float:
        """Runs a pass, and returns the largest gradient of those ops. It is infinite if any weight's is not finite."""
        self._peaks = []
        with ExitStack() as hooks:
            found = self._replay.forward(dtype, run_op=partial(self._run_op, hooks), then=of_a_mean_loss)
        return largest(each for _, each in self._peaks) if largest(found) < math.inf else math.inf

    def by_module(self) -> dict[nn.Module, Large]:
        """Those that were large in the latest pass."""
        peaks = [(module, each.item()) for module, each in self._peaks]
        peaks.sort(key=lambda each: each[1])  # so that each module's largest comes last
        return {module: Large(value, "gradient") for module, value in peaks if value >= LARGE}

    def _run_op(
        self, hooks: ExitStack, frame: Frame, op: Op, function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        result = run_op(frame, op, function, args, kwargs)
        if op.kind in COMPUTE_NOTHING or frame.module is None or not (results := floats_in(result)):
            return result
        site = frame.module, op.name
        if results[0].dtype is torch.float16:
            self._in_fp16.add(site)
        if op.name == "embedding":  # as transformers has it do for the sake of checkpoints
            results[0].requires_grad_()
        # Autocast casts the operands of a product, so their gradients are fp16 too.
        for tensor in [results[0], *operands_of(args, kwargs)] if op.kind is Kind.PRODUCT else results[:1]:
            if site in self._in_fp16 and tensor.requires_grad:
                hooks.enter_context(tensor.register_hook(partial(self._note, frame.module)))
        return result

    def _note(self, module: nn.Module, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._peaks.append((module, peak(gradient)))
