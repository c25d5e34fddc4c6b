"""Traces the passes whose ops are being sampled anyway, and keeps the one that took most memory."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import BackwardCall, in_backward
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.monitors.memory.resident import gradients_of, weights_in
from amp_nb.monitors.memory.trace import Trace
from amp_nb.state.blocks import Blocks
from amp_nb.state.containers import tensors_in
from amp_nb.state.models import Model
from amp_nb.state.small_batches import SmallBatches, batch_shape

MAX_TRAINING_PASSES = 4  # enough for a step with several losses, and to see gradients accumulate
MAX_EVALUATION_PASSES = 2


@dataclass(eq=False)
class Pass:
    trace: Trace
    trains: bool
    activations: int  # measured
    batch: tuple[int, ...]  # the shape of the model's first input
    progress: float = 1.0  # the share of the forward pass that was done when it failed


class Passes:
    """It listens to forward and backward passes only while it has a trace open."""

    def __init__(self, run: Context) -> None:
        self._run = run
        self.largest: Pass | None = None
        self.block_count = 0
        self.gradients_in_forward = self.gradients_in_backward = False
        self._trace: Trace | None = None
        self._recomputed = False
        self._is_ending = False  # from the start of its last backward pass, through the unscaling
        self._batch: tuple[int, ...] = ()
        self._unfinished: set[int] = set()  # the weights of the model whose forward pass is under way
        self._blocks: dict[int, int] = {}
        self._passes_left = {True: MAX_TRAINING_PASSES, False: MAX_EVALUATION_PASSES}
        if run.plan.device != "xla":  # its tensors have no memory until the compiler gives them some
            run.events.op.listen(self._op)
            run.events.model.listen(self._new_model)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if not model.has_weights or not self._passes_left[True]:
            return
        for group in Blocks(module).groups():
            weights = [id(weight) for each in group for weight in each.parameters()]
            if not any(each in self._blocks for each in weights):
                self.block_count += 1
                self._blocks.update(dict.fromkeys(weights, self.block_count))
        self._run.events.forward.listen(self._forward)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if self._run.own_work:
            return
        if self._trace is None and self._run.steps >= 2:
            self._run.events.forward.discard(self._forward)
        self._batch = self._batch or batch_shape((args, kwargs))
        self._unfinished = set(map(id, module.parameters()))

    def _op(self, op: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        if self._is_ending or in_backward():
            if self._trace is not None:
                self._trace.add_backward(args, kwargs, result)
            return
        if self._recomputed != self._run.recomputes:  # the pass ran out of memory, and has started again
            self._recomputed, self._trace, self.largest = self._run.recomputes, None, None
        if self._trace is None and self._starts_a_pass(args):
            self._open()
        if self._trace is not None:
            self._trace.add_forward(op, args, kwargs, result)

    def _starts_a_pass(self, args: Args) -> bool:
        builds_graph = torch.is_grad_enabled()
        if not self._passes_left[builds_graph]:
            return False
        return THREAD.where == INSIDE or (builds_graph and any(x.requires_grad for x in tensors_in(args)))

    def _open(self) -> None:
        plan, events = self._run.plan, self._run.events
        self._trace = Trace(plan.device, plan.autocast, self._blocks)
        self.gradients_in_forward |= THREAD.where == INSIDE and bool(self._gradients())
        events.forward_done.listen(self._forward_done)
        events.backward.listen(self._backward, Phase.SAVE)
        events.backward_done.listen(self._backward_done, Phase.SAVE)

    def _gradients(self) -> list[Tensor]:
        run = self._run
        return [] if run.trains_on_threads else gradients_of(weights_in(run.models.with_weights(), []))

    def _forward_done(self, module: nn.Module, output: Any) -> None:
        if self._trace is None or self._run.own_work:
            return
        self._unfinished = set()
        if len(self._trace.ops) == self._trace.model_returned_at:  # the sampling has ended
            self.close()
            return
        self._trace.add_output(output, self._run.plan.request.outputs == "fp32")
        if not self._trace.builds_graph:
            self.close()

    def _backward(self, call: BackwardCall) -> None:
        self._is_ending = not call.create_graph
        self.gradients_in_backward |= bool(self._gradients())

    def _backward_done(self, call: BackwardCall) -> None:
        if not call.create_graph:
            self.close()

    def close(self, failed_request: int | None = None) -> Pass | None:
        """End the open trace. With `failed_request`, an allocation of that many bytes has cut it short."""
        trace, self._trace, self._is_ending = self._trace, None, False
        batch, self._batch = self._batch, ()
        events = self._run.events
        events.forward_done.discard(self._forward_done)
        events.backward.discard(self._backward)
        events.backward_done.discard(self._backward_done)
        if trace is None:
            return None
        failed = failed_request is not None
        trains = trace.saw_backward or (failed and trace.builds_graph)
        done = Pass(trace, trains, trace.finish(self._gradients(), is_complete=not failed), batch)
        if failed and not trace.saw_backward:
            trace.add_failed(failed_request or 0)
            if self._unfinished:
                done.progress = max(1, len(self._unfinished & trace.weights_read)) / len(self._unfinished)
        self._passes_left[trains] = max(0, self._passes_left[trains] - 1)
        if not self._passes_left[True]:
            events.op.discard(self._op)
            events.forward.discard(self._forward)
        if self.largest is None or _rank(done) >= _rank(self.largest):
            self.largest = done
        if trace.saw_backward and not failed and self.largest is done:
            self._run.shared(SmallBatches).learn(batch, done.activations)
        return done


def _rank(each: Pass) -> tuple[bool, float]:
    return each.trains, each.activations / each.progress
