"""--workers N: the cell's DataLoaders load ahead of the loop, in the order that they would without it.

No loader is changed. It only gives out another kind of iterator while the run lasts.
"""

import copy
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from amp_nb.compat.compiler import never_compiled
from amp_nb.compat.features import Feature
from amp_nb.compat.loaders import NEW_ITERATOR, InProcessIterator, iterator_with_workers
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Context, Part
from amp_nb.speed.worker_pool import Epoch, WorkerPool, global_random_state

_NEW_ITERATOR: Patch["Workers"] = Patch(*NEW_ITERATOR)


@_NEW_ITERATOR.stand_in
@never_compiled
def new_iterator(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    part = _NEW_ITERATOR.owner
    iterator = part.iterator_for(loader) if part is not None and not (args or kwargs) else None
    return _NEW_ITERATOR.original(loader, *args, **kwargs) if iterator is None else iterator


def _samplers(loader: DataLoader[Any]) -> Iterator[Any]:
    """The one that gives the batches, and each that it wraps."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(8):
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        if (sampler := getattr(sampler, "sampler", None) if inner is None else inner) is None:
            return


def _most_ahead(loader: DataLoader[Any]) -> int | None:
    """A sampler draws from its own generator once more as it ends, so a loop that may break must get there itself."""
    if all(getattr(each, "generator", None) is None for each in _samplers(loader)):
        return None
    try:
        return len(loader) - 1
    except TypeError:
        return None


@dataclass(eq=False)
class _Known:
    """What a run keeps for one loader."""

    pool: WorkerPool
    dataset_name: str
    sampler_is_checked: bool
    last_epoch: Epoch | None = None


class _LoadingAhead(InProcessIterator):
    """Starts as torch's own does, so that it takes the same numbers from the random generators."""

    def __init__(self, loader: DataLoader[Any], known: _Known, part: "Workers") -> None:
        super().__init__(loader)
        self._known, self._part = known, weakref.ref(part)
        self._epoch = Epoch(self.indices, _most_ahead(loader))
        # `next(iter(loader))` in a loop would throw away all that was loaded ahead.
        self._may_take_one = known.last_epoch is not None and known.last_epoch.given == 1
        known.last_epoch = self._epoch

    def next_indices(self) -> Any:
        return self._epoch.take()

    def next_batch(self) -> Any:
        __tracebackhide__ = True
        known, part = self._known, self._part()
        loaded = known.pool.load(self._epoch, self.fetcher, self.seed) if self._can_load_ahead() else None
        batch = super().next_batch() if loaded is None else loaded.batch
        if part is not None and loaded is not None:
            part.note_loaded_ahead(known.dataset_name, loaded.drew_random_numbers)
        elif part is not None and known.pool.obstacle:
            part.note_left_alone(known.dataset_name, known.pool.obstacle)
        return batch

    def _can_load_ahead(self) -> bool:
        known = self._known
        if not self._epoch.given:
            return known.sampler_is_checked and not self._may_take_one
        if not known.sampler_is_checked:
            known.sampler_is_checked, before = True, global_random_state()
            self._epoch.draw()
            if global_random_state() != before:
                known.pool.refuse(
                    "its sampler draws random numbers for each batch, so the order would change"
                )
        return True


class Workers(Part):
    needs = (Feature.WORKERS,)
    patches = (_NEW_ITERATOR,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._count = run.plan.request.workers or 0
        self._known: weakref.WeakKeyDictionary[DataLoader[Any], _Known] = weakref.WeakKeyDictionary()
        self._pools: weakref.WeakSet[WorkerPool] = weakref.WeakSet()  # an iterator may outlive its loader
        self._saw_loader = False

    def iterator_for(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        """None leaves the loader to torch."""
        self._saw_loader, name = True, type(loader.dataset).__name__
        pins_memory = self.run.plan.device == "cuda" or (
            loader.pin_memory and torch.accelerator.is_available()
        )
        if isinstance(loader.dataset, IterableDataset):
            self.note_left_alone(
                name, "it is an IterableDataset, whose order depends on the number of workers"
            )
        elif loader.num_workers:
            return self._with_enough_workers(loader, pins_memory)
        elif sys.platform != "linux":
            self.note_left_alone(name, "only on Linux can a worker safely start as a copy of this process")
        else:
            if loader not in self._known:
                is_plain = all(
                    type(each).__module__.startswith(("torch.", "builtins")) for each in _samplers(loader)
                )
                known = self._known[loader] = _Known(WorkerPool(self._count, pins_memory), name, is_plain)
                self._pools.add(known.pool)
            return _LoadingAhead(loader, self._known[loader], self)
        return None

    def _with_enough_workers(self, loader: DataLoader[Any], pins_memory: bool) -> Iterator[Any] | None:
        """Its dataset is meant for workers, and may rely on being copied afresh for each epoch."""
        name = type(loader.dataset).__name__
        if loader.persistent_workers:  # it would keep this iterator after the run
            self.note_left_alone(name, f"it keeps {loader.num_workers} workers of its own")
            return None
        if loader.num_workers < self._count:
            self.note_loaded_ahead(name, drew_random_numbers=False)
        other = copy.copy(loader)
        other.num_workers, other.pin_memory = max(self._count, loader.num_workers), pins_memory
        return iterator_with_workers(other)

    def note_loaded_ahead(self, dataset_name: str, drew_random_numbers: bool) -> None:
        self.run.facts["workers"] = (
            f"{self._count}, loading ahead; random augmentation draws differently in them"
        )
        if drew_random_numbers:
            self.run.findings.note(
                "workers-random",
                f"{dataset_name} draws random numbers, and workers draw different ones. Its augmentation is as random "
                "as before, but later draws, such as dropout and the next shuffle, differ from a run without "
                "--workers. To repeat a run exactly, keep the same --workers.",
                dataset_name,
            )

    def note_left_alone(self, dataset_name: str, reason: str) -> None:
        self.run.findings.note(
            "workers-unsuited",
            f"The DataLoader of {dataset_name} loads as it does without --workers, because {reason}. "
            "Change that, or leave out --workers.",
            dataset_name,
        )

    def restore(self) -> None:
        for pool in list(self._pools):
            pool.close()
        self._pools.clear()
        self._known.clear()

    def conclude(self, error: BaseException | None) -> None:
        if not self._saw_loader and error is None:
            message = (
                "--workers saw no plain DataLoader start. Start its loop inside the cell, or leave it out."
            )
            self.run.findings.note("option-unused", message, "workers")
