"""Chooses the loss scale by running the first backward pass of each kind beforehand, as a rehearsal.

A pass that cannot be rehearsed starts from a low scale, and is measured as it runs.
"""

import math
from contextlib import ExitStack

import torch
from torch import Tensor

from amp_nb.compat.autograd import BackwardCall, Engine, Graph, function_class
from amp_nb.core.context import Context
from amp_nb.core.logits.deferred import REPEATABLE_FUNCTIONS
from amp_nb.core.saved_tensor_hooks import SavedTensorHooks
from amp_nb.precision.fp32_modules import Fp32Modules
from amp_nb.precision.scaling.discarding import discarding_gradients
from amp_nb.precision.scaling.gradients import ScaledGradients, all_finite, any_of, largest, peak, times
from amp_nb.precision.scaling.hooks import GradientHooks
from amp_nb.spec.loss_scale import ANY_PASS, LossScale

MAX_REHEARSED_KINDS = 8
SHARE_OF_HEADROOM = 0.25  # of a weight's, for a gradient on the way, since a lower scale loses the small ones


class OnTheWay(ExitStack):
    """While it is open, it measures the fp16 gradients on the way to the weights. They may be the larger ones."""

    def __init__(self, run: Context) -> None:
        super().__init__()
        self._run, self._peaks = run, list[Tensor]()
        # The gradient of a weight whose module runs in fp32 may be of any size.
        self.is_all_that_counts = run.shared(Fp32Modules).has_choices

    def cover(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.callback(node.register_prehook(self._note).remove)

    def _note(self, gradients: tuple[Tensor | None, ...]) -> None:
        with self._run.working(), torch.no_grad():
            self._peaks += [peak(x) for x in gradients if x is not None and x.dtype is torch.float16]

    def largest_with(self, of_weights: float) -> float:
        """The largest scaled gradient that has to fit into fp16."""
        if not of_weights < math.inf:
            return of_weights
        on_the_way = 0.0 if (found := any_of(self._peaks)) is None else found.item() * SHARE_OF_HEADROOM
        return on_the_way if self.is_all_that_counts else max(on_the_way, of_weights)


def calibrate(
    run: Context,
    scale: LossScale,
    hooks: GradientHooks,
    call: BackwardCall,
    graph: Graph,
    engine: Engine,
    alone: bool,
) -> None:
    if not scale.dynamic or ANY_PASS in scale.checked or not graph.leaves:
        return
    kind = f"{type(call.roots()[0]).__name__} {len(graph.leaves)} {call.accumulate_grad}"
    if kind in scale.checked:
        return
    if len(scale.checked) >= MAX_REHEARSED_KINDS:
        kind = ANY_PASS
    # Python backward functions and saved-tensor hooks may not survive a second pass.
    elif (
        alone and all(map(_is_repeatable, graph.functions)) and not run.shared(SavedTensorHooks).has_the_cells
    ):
        if not all_finite(call.outputs):
            return
        _rehearse(run, scale, hooks, call, graph, engine)
    scale.checked.add(kind)


def _is_repeatable(node: object) -> bool:
    return function_class(node) in REPEATABLE_FUNCTIONS


def _rehearse(
    run: Context, scale: LossScale, hooks: GradientHooks, call: BackwardCall, graph: Graph, engine: Engine
) -> None:
    """Try the pass at several scales, touching no `.grad` and no hook."""
    inputs = tuple(call.inputs or [leaf for leaf in graph.leaves if leaf.requires_grad])
    probe = BackwardCall(call.outputs, call.seeds, True, False, inputs, True, False)

    def peak_at(value: float) -> float:
        peaks, on_the_way = list[Tensor](), OnTheWay(run)
        with on_the_way, discarding_gradients(graph, inputs, lambda gradient: peaks.append(peak(gradient))):
            if on_the_way.is_all_that_counts:  # otherwise the rehearsal itself shows an overflow there
                on_the_way.cover(graph)
            kept = probe.run(engine, [None if seed is None else times(seed, value) for seed in call.seeds])
        return on_the_way.largest_with(largest([*peaks, *kept]))

    retained = [(tensor, tensor.grad) for tensor in hooks.retained(graph)]
    try:
        run.events.disturbed()
        hooks.begin(ScaledGradients(1.0, differentiable=False), graph, muted=True)
        with run.working(), torch.autograd.set_detect_anomaly(False):
            scale.calibrate(peak_at)
    except (RuntimeError, MemoryError):
        # Out of memory, or a fault that the real pass will report. That pass then starts from a low scale.
        return
    finally:
        hooks.end()
        for tensor, gradient in retained:
            tensor.grad = gradient
