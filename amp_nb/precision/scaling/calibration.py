"""Rehearses the first backward pass of each kind, so that the scale suits it from the start."""

import torch

from amp_nb.compat.autograd import BackwardCall, Engine, Graph
from amp_nb.core.context import Context
from amp_nb.precision.scaling.gradients import all_finite, largest, times
from amp_nb.precision.scaling.hooks import GradientHooks
from amp_nb.spec.loss_scale import ANY_PASS, LossScale

MAX_REHEARSED_KINDS = 8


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
    elif alone and not graph.functions and not run.repacks_saved_tensors:
        if not all_finite(call.outputs):
            return
        _rehearse(run, scale, hooks, call, graph, engine)
    scale.checked.add(kind)


def _rehearse(
    run: Context, scale: LossScale, hooks: GradientHooks, call: BackwardCall, graph: Graph, engine: Engine
) -> None:
    """Try the pass at several scales, touching no `.grad` and no hook."""
    inputs = tuple(call.inputs or [leaf for leaf in graph.leaves if leaf.requires_grad])
    probe = BackwardCall(call.outputs, call.seeds, True, False, inputs, True, False)

    def peak_at(value: float) -> float:
        return largest(
            probe.run(engine, [None if seed is None else times(seed, value) for seed in call.seeds])
        )

    retained = [(tensor, tensor.grad) for tensor in hooks.retained(graph)]
    try:
        run.untimed = hooks.muted = True
        hooks.begin(1.0, graph)
        with run.working(), torch.autograd.set_detect_anomaly(False):
            scale.calibrate(peak_at)
    except RuntimeError:
        return  # out of memory, or a fault that the real pass will report
    finally:
        hooks.end()
        for tensor, gradient in retained:
            tensor.grad = gradient
        run.backend.reset_peak_memory()  # keeping the graph took memory that no real step needs
