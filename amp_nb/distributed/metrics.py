"""torchmetrics adds up the states of all ranks, which counts twice an evaluation that each ran whole."""

import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from amp_nb.core.context import Context, Part
from amp_nb.core.settings import set_attribute
from amp_nb.state.containers import tensors_in


def _is_the_same_everywhere(metric: Any) -> bool:
    values = [each.tolist() for each in tensors_in(metric.metric_state)]
    digests: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(pickle.dumps(values)).digest())
    return len(set(digests)) == 1


class Metrics(Part):
    def __init__(self, run: Context, has_own_sampler: Callable[[], bool]) -> None:
        super().__init__(run)
        self._has_own_sampler = has_own_sampler
        self._patches = ExitStack()
        self._events = run.events.fetch, run.events.forward  # the cell itself may import it
        for event in self._events:
            event.listen(self._cover)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._patches.close)

    def _cover(self, *_: Any) -> None:
        metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
        if metric is None:
            return
        for event in self._events:
            event.discard(self._cover)
        original = metric.sync

        @functools.wraps(original)
        def sync(each: Any, *args: Any, **kwargs: Any) -> None:
            syncs = kwargs.get("should_sync", True) and each.distributed_available_fn()
            if not (syncs and not self._has_own_sampler() and _is_the_same_everywhere(each)):
                original(each, *args, **kwargs)

        set_attribute(self._patches, metric, "sync", sync)
