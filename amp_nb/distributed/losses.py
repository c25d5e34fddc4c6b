"""Weights each rank's loss, so that the mean of the ranks' gradients is the whole batch's.

A share counts by its rows. A cross-entropy with padding or class weights divides by another number, which
differs between ranks, so they exchange it.
"""

from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from amp_nb.compat.autograd import BackwardCall, Graph
from amp_nb.compat.losses import mean_cross_entropies, sums_its_rows
from amp_nb.core.context import Context, Part
from amp_nb.distributed.sharding import Sharding

MAX_TERMS = 4
CHECKED_PASSES = 4


def _times(factor: Tensor, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else each * factor.to(each) for each in gradients)


class Losses(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._sharding = run.shared(Sharding)
        self._checked = 0
        self._hooks = ExitStack()
        self._sharding.pass_starts.listen(self._new_pass)
        run.events.backward.listen(self._backward)
        run.events.backward_done.listen(lambda call: self._hooks.close())

    def _new_pass(self, variables: object) -> None:
        self._checked = 0

    def _backward(self, call: BackwardCall) -> None:
        share = self._sharding.share
        if share is None or not call.accumulate_grad:
            return
        if share.weight != 1:
            call.seeds = tuple(None if seed is None else seed * share.weight for seed in call.seeds)
        if self._checked < CHECKED_PASSES and isinstance(call.outputs[0], Tensor):
            self._checked += 1
            if sums_its_rows(call.outputs[0]):
                self.run.findings.warn(
                    "summed-loss",
                    "The loss seems to be a sum over the batch. Ranks average their gradients, so these are "
                    f"1/{dist.get_world_size()} of what one process gives. Use the mean of the batch.",
                )

    def count_targets(self, graph: Graph) -> None:
        """Every rank calls it, even with no cross-entropy: it cannot know what the others hold."""
        share = self._sharding.share
        if share is None:
            return
        with self.run.working(), torch.no_grad():
            terms = mean_cross_entropies(graph)
            count, ranks = len(terms), dist.get_world_size()
            # A loop over the rows makes terms that have no partner on another rank.
            if count > MAX_TERMS or (count > 1 and count % share.rows == 0):
                count = 0
            # A row for each number of terms: how many ranks have that number, then their divisors.
            table = torch.zeros(MAX_TERMS + 1, MAX_TERMS + 1, device=self.run.backend.torch_device())
            if count:
                divisors = torch.stack([divisor.to(table) for _, divisor in terms])
                table[count, 0], table[count, 1 : count + 1] = 1, divisors
            dist.all_reduce(table)
            if not count:
                return
            totals = table[count, 1 : count + 1]
            usable = (table[count, 0] == ranks) & (totals > 0)
            factors = torch.where(usable, divisors * ranks / totals / share.weight, 1)
            for (node, _), factor in zip(terms, factors, strict=True):
                self._hooks.enter_context(node.register_prehook(partial(_times, factor)))
