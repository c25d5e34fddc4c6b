"""torchmetrics adds up the states of all ranks, which counts twice an evaluation that each ran whole."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from amp_nb.compat.patches import library_patch
from amp_nb.core.context import Context, Part
from amp_nb.distributed.sharding import Sharding
from amp_nb.state.containers import tensors_in


def _is_the_same_everywhere(metric: Any) -> bool:
    values = [each.tolist() for each in tensors_in(metric.metric_state)]
    digests: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(pickle.dumps(values)).digest())
    return len(set(digests)) == 1


class Metrics(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._patches = ExitStack()
        self._events = run.events.fetch, run.events.forward  # the cell itself may import it
        for event in self._events:
            event.listen(self._cover)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._patches.close)

    def _cover(self, *_: object) -> None:
        metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
        if metric is None:
            return
        for event in self._events:
            event.discard(self._cover)
        library_patch(metric, "sync", Metrics._sync).install(self._patches, self)

    def _sync(self, sync: Callable[..., None], metric: Any, *args: Any, **kwargs: Any) -> None:
        is_wanted = kwargs.get("should_sync", True) and metric.distributed_available_fn()
        if not is_wanted or self._needs_sync(metric):
            sync(metric, *args, **kwargs)

    def _needs_sync(self, metric: Any) -> bool:
        if self.run.own_work:  # the fp32 check replays a model on this rank alone
            return False
        return self.run.shared(Sharding).has_own_sampler or not _is_the_same_everywhere(metric)
