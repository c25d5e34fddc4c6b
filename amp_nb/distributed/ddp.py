"""DistributedDataParallel with no wrapper in sight.

The cell calls its own model. Just before each backward pass, a DDP module that holds the same weights is shown
the loss, which arms its reducer. So methods other than `forward`, several calls in one step, tied weights and
freezing all work.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_nb.compat.autograd import BackwardCall, node_of, walk
from amp_nb.compat.distributed import hides_leaves
from amp_nb.core.context import Context
from amp_nb.core.module_calls import PAUSED, THREAD
from amp_nb.distributed.strategy import Strategy, average_gradients

MAX_REDUCERS = 3  # each holds a buffer the size of its gradients; a GAN needs two


class Holder(nn.Module):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, *losses: Tensor) -> Any:
        return losses


class Ddp(Strategy):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._reducers: dict[Any, DistributedDataParallel] = {}
        self._afterwards: list[Tensor] = []
        run.events.backward.listen(self._backward)
        run.events.backward_done.listen(self._backward_done)

    def _backward(self, call: BackwardCall) -> None:
        self._afterwards, self.families = [], []
        if not call.accumulate_grad:
            return
        graph = walk(call.roots())
        weights = self.replicated_weights(call, graph)
        if not weights:
            return
        unusual = call.inputs or call.create_graph or hides_leaves(graph)
        if (
            unusual
            or self.run.plan.casts_weights
            or any(family.has_sparse_gradients for family in self.families)
            or not all(
                isinstance(each, nn.Parameter) and each.device == weights[0].device for each in weights
            )
            or not all(isinstance(output, Tensor) for output in call.outputs)
        ):
            self._afterwards = weights
            self.run.events.averaged_by_hand(weights)
            return
        where, THREAD.where = THREAD.where, PAUSED
        try:
            with self.run.working(), torch.enable_grad():
                self._reducer_for(weights).forward(*call.outputs)
        finally:
            THREAD.where = where

    def _reducer_for(self, weights: list[Tensor]) -> DistributedDataParallel:
        # A reducer hooks the weights' graph nodes, and those are new once a model changes dtype or device.
        key = (node_of(weights[0]), node_of(weights[-1]), *map(id, weights))
        reducer = self._reducers.pop(key, None) or DistributedDataParallel(
            Holder(weights), init_sync=False, find_unused_parameters=True
        )
        self._reducers[key] = reducer
        if len(self._reducers) > MAX_REDUCERS:
            del self._reducers[next(iter(self._reducers))]
        return reducer

    def _backward_done(self, call: BackwardCall) -> None:
        with self.run.working():
            average_gradients(self._afterwards)
            self.share_buffers()
