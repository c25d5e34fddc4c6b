"""Agreement between the processes that train one model.

A backward pass is shared only when DDP or FSDP2 communicates in it anyway, so no rank is ever made to wait
for one that does something else. Only shared passes move the shared scale, which keeps it equal everywhere.
"""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from amp_nb.compat.autograd import BackwardCall, Graph
from amp_nb.compat.distributed import (
    allows_uneven_inputs,
    has_group,
    hides_leaves,
    is_sharded,
    sharded_models,
)
from amp_nb.compat.patches import Patching, before
from amp_nb.core.context import Context
from amp_nb.precision.scaling.verdicts import Verdicts
from amp_nb.spec.loss_scale import LossScale

_ALONE = nullcontext()


def is_first_rank() -> bool:
    if has_group():
        return dist.get_rank() == 0
    # Before the group starts and after it ends. A launcher sets both, and RANK alone may mean anything.
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def _largest(values: list[float], groups: Iterable[Any]) -> list[float]:
    for group in groups:
        backend = str(dist.get_backend(group))
        device = "cpu" if "gloo" in backend else torch.accelerator.current_accelerator() or "cpu"
        shared = torch.tensor(values, dtype=torch.float64, device=device)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        values = shared.tolist()
    return values


def _copy(scale: LossScale) -> LossScale:
    return replace(scale, checked=set(scale.checked))


class Peers(Patching):
    """The other processes that train the same model. Who takes part, and so the scale in use, can differ by pass."""

    def __init__(self, run: Context, verdicts: Verdicts) -> None:
        self._run, self.alone = run, True
        # By DDP module, since its last forward pass: (weights, process group, whether it will reduce).
        self._replicas: dict[int, tuple[list[Tensor], Any, bool]] = {}
        self._verdicts = verdicts
        self._groups: list[Any] = []  # those that share the current pass
        self._shared: list[Tensor] = []  # what it fills, whether or not this rank's graph reaches it
        self._gathered: set[int] = set()
        self._agreed_with: set[int] = set()
        self._own_scale: LossScale | None = None
        self._untold_overflow = False
        run.events.overflow.listen(self._overflow)
        run.events.averaged_by_hand.listen(self._averaged_by_hand)

    def _averaged_by_hand(self, weights: list[Tensor]) -> None:
        self._replicas[0] = weights, dist.group.WORLD, True

    @before(DistributedDataParallel, "forward")
    def _note_forward(self, ddp: DistributedDataParallel, /, *_: object, **__: object) -> None:
        if not torch.is_grad_enabled():
            return
        weights: list[Tensor] = [weight for weight in ddp.parameters() if weight.requires_grad]
        if allows_uneven_inputs(ddp):
            self._agreed_with.clear()  # ranks may take different numbers of steps, so agree again afterwards
            self._replicas[id(ddp)] = weights, None, True
        else:
            self._replicas[id(ddp)] = weights, ddp.process_group, ddp.require_backward_grad_sync

    def largest(self, value: float) -> float:
        """Of the values that the processes give; infinity if any is not finite."""
        return _largest([value if math.isfinite(value) else math.inf], self._groups)[0]

    def any_overflow(self, found: bool) -> bool:
        if not self._groups:
            return found
        found, self._untold_overflow = found or self._untold_overflow, False
        return bool(self.largest(float(found)))

    def receivers(self, leaves: list[Tensor]) -> list[Tensor]:
        """The tensors whose `.grad` a pass with these leaves fills."""
        if not self._shared:
            return leaves
        return self._shared + [leaf for leaf in leaves if id(leaf) not in self._gathered]

    def _overflow(self, late: bool) -> None:
        if not self.alone and not self._groups:
            self._untold_overflow = True  # under no_sync: the pass that ends the accumulation tells the rest

    def during(self, call: BackwardCall, graph: Graph) -> AbstractContextManager[None]:
        return self._among_peers(call, graph) if has_group() else _ALONE

    @contextmanager
    def _among_peers(self, call: BackwardCall, graph: Graph) -> Iterator[None]:
        verdicts = self._verdicts
        try:
            holds_scaled = self._find_peers(call, graph)
            shared_scale = verdicts.scale
            if holds_scaled:  # FSDP2 keeps this pass's gradients, still scaled: the scale must not move
                verdicts.scale, self._groups = _copy(shared_scale), []
            elif self._agreed_with and not self._groups:
                verdicts.scale = self._own_scale = self._own_scale or _copy(shared_scale)
            try:
                yield
            finally:
                if verdicts.scale is not shared_scale:
                    verdicts.read()
                    verdicts.scale, self._run.loss_scale = shared_scale, shared_scale.value
        finally:
            self.alone, self._groups, self._shared, self._gathered = True, [], [], set()

    def _find_peers(self, call: BackwardCall, graph: Graph) -> bool:
        """Work out who shares this pass. Returns whether FSDP2 will hold its gradients back."""
        leaves = set(map(id, graph.leaves))
        hidden = hides_leaves(graph)
        groups, holds_scaled = [], False
        for key, (weights, group, reduces) in list(self._replicas.items()):
            if hidden or not leaves.isdisjoint(map(id, weights)):
                self.alone = False
                if call.accumulate_grad:
                    del self._replicas[key]
                    self._shared += weights if reduces else []
                    groups += [group] if reduces and group is not None else []
        for model in sharded_models():
            if hidden or not leaves.isdisjoint(model.gathered):
                self.alone = False
                self._shared += model.shards
                self._gathered |= model.gathered
                holds_scaled |= not model.reduces
        if call.accumulate_grad:
            sharded: Any = filter(is_sharded, [*self._shared, *graph.leaves])
            meshes = {id(each.device_mesh): each.device_mesh for each in sharded}
            groups += [group for mesh in meshes.values() for group in mesh.get_all_groups()]
        self._groups = list({id(group): group for group in groups}.values())
        if self._groups:
            self.alone = False
            self._agree()
        return holds_scaled

    def _agree(self) -> None:
        """Once for each group: ranks may have resumed differently, or have run other passes first."""
        if self._agreed_with.issuperset(map(id, self._groups)):
            return
        self._agreed_with.update(map(id, self._groups))
        self._verdicts.read()
        scale = self._verdicts.scale
        value, unknown, passes = _largest([-scale.value, not scale.known, -scale.clean_passes], self._groups)
        self._verdicts.scale = replace(scale, value=-value, known=not unknown, clean_passes=int(-passes))
