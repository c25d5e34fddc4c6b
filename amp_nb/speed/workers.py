"""--workers N: torch's own workers load each epoch of the cell's DataLoaders ahead, in the order of the plain loop.

No loader is changed. Its sampler still runs in the cell's process, and each batch is remembered by its indices
until it has arrived. So the loop can go back to loading for itself at any moment, and miss nothing.
"""

import copy
import math
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from amp_nb.compat.features import Feature
from amp_nb.compat.loaders import NEW_ITERATOR, InProcessIterator, batches_in_all, stop_workers
from amp_nb.compat.patches import instead_of
from amp_nb.core.context import Context, Part
from amp_nb.speed.dataset_copy import DatasetCopy
from amp_nb.speed.worker_batches import Loaded, WorkerBatches, global_random_state
from amp_nb.state.containers import map_tensors
from amp_nb.state.reachable import CannotRepeat, package_of

MAX_COPIED_BYTES = 2**20


def _samplers(loader: DataLoader[Any]) -> list[Any]:
    """The one that gives the batches, and each that it wraps."""
    samplers: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for each in samplers:
        inner = (getattr(each, name, None) for name in ("batch_sampler", "sampler"))
        samplers += [x for x in inner if x is not None and len(samplers) < 8]
    return samplers


def _out_of_shared_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Each shared tensor holds a file open, and a loop that collects its labels would run out of them."""
    is_small = tensor.layout is torch.strided and tensor.nbytes <= MAX_COPIED_BYTES
    return tensor.clone() if is_small and tensor.is_shared() else tensor


class _Indices:
    """A sampler's batches, which may be read ahead."""

    def __init__(self, sampler: Iterator[Any], most_ahead: float) -> None:
        self._sampler, self._left = sampler, most_ahead
        self._end: Exception | None = None  # kept for the batch at which the loop would have met it
        self.drawn: deque[Any] = deque()  # and not yet given

    def draw(self) -> bool:
        try:
            if self._end is None:
                self.drawn.append(next(self._sampler))
                self._left -= 1
        except Exception as error:
            self._end = error
        return self._end is None

    def take(self) -> Any:
        if not self.drawn and not self.draw():
            error, self._end = self._end, StopIteration()
            raise error or StopIteration
        return self.drawn.popleft()

    def __iter__(self) -> Iterator[Any]:
        yield from list(self.drawn)
        while self._left > 0 and self.draw():
            yield self.drawn[-1]


class _LoadingAhead(InProcessIterator):
    """One epoch. It starts as torch's own does, so that it takes the same numbers from the random generators."""

    def __init__(self, loader: DataLoader[Any], part: "Workers") -> None:
        super().__init__(loader)
        self._loader, samplers = loader, _samplers(loader)
        self._part: Workers | None = part  # None once the loop loads for itself
        # A sampler draws from its own generator once more as it ends, so a loop that may break must get there itself.
        has_generator = any(getattr(each, "generator", None) is not None for each in samplers)
        most_ahead = (batches_in_all(self) or math.inf) - 1 if has_generator else math.inf
        self._indices = _Indices(self.indices, most_ahead)
        self._is_sampler_plain = all(package_of(type(each)) in ("torch", "builtins") for each in samplers)
        self._sampler_copy: DatasetCopy | None = None
        self._workers: tuple[Any, DatasetCopy] | None = None

    def next_indices(self) -> Any:
        return self._indices.take()

    def next_batch(self) -> Any:
        part, loaded = self._part, None
        if part is not None:
            try:
                loaded = self._from_workers(part)
            except CannotRepeat:
                loaded = Loaded(None, obstacle="it holds too many objects to check that a copy would do")
        if part is not None and loaded is not None and loaded.obstacle is None:
            self._indices.take()
            part.note_loaded_ahead(self._loader, loaded.drew_random_numbers)
            return map_tensors(loaded.batch, _out_of_shared_memory)
        if loaded is not None:
            self.stop()
        batch = super().next_batch()  # if a worker's error was the dataset's own, it comes again here
        if part is not None and loaded is not None and loaded.obstacle:
            part.leave_alone(self._loader, loaded.obstacle)
        return batch

    def _from_workers(self, part: "Workers") -> Loaded | None:
        """None leaves one batch to the loop, and an obstacle all the rest."""
        if self._workers is None:
            if not self._is_sampler_plain and self._sampler_copy is None:  # see what a step does to it
                self._indices.draw()
                self._sampler_copy = DatasetCopy(*_samplers(self._loader))
                return None
            if obstacle := self._sampler_obstacle() or self._start(part):
                return Loaded(None, obstacle=obstacle)
        assert self._workers is not None
        iterator, dataset_copy = self._workers
        if name := dataset_copy.change():
            return Loaded(None, obstacle=f"the loop changes {name}, which the workers would not see")
        try:
            return next(iterator)
        except StopIteration:
            self.stop()
            return None
        except Exception as error:
            cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]  # after its traceback
            return Loaded(None, obstacle=f"it failed in a worker ({cause[:120]})")

    def _sampler_obstacle(self) -> str | None:
        if self._sampler_copy is None:
            return None
        if name := self._sampler_copy.change():
            return f"the loop changes {name}, and reading ahead would miss that"
        before = global_random_state()
        self._indices.draw()
        is_random = global_random_state() != before
        return (
            "its sampler draws random numbers for each batch, so the order would change"
            if is_random
            else None
        )

    def _start(self, part: "Workers") -> str | None:
        """Returns what stands in the way, if anything does."""
        dataset_copy = DatasetCopy(self.fetcher.dataset, self.fetcher.collate_fn)
        if dataset_copy.obstacles:
            return dataset_copy.obstacles[0]
        batches = DataLoader(
            WorkerBatches(self.fetcher, dataset_copy),
            batch_size=None,
            sampler=self._indices,
            collate_fn=lambda loaded: loaded,
            num_workers=1,
            multiprocessing_context="fork",  # a class that a cell defines exists in no other kind of process
            generator=torch.Generator().manual_seed(self.seed),
        )
        self._workers = part.with_workers(batches, self._loader.pin_memory), dataset_copy
        return None

    def stop(self) -> None:
        workers, self._workers, self._part = self._workers, None, None
        if workers is not None:
            stop_workers(workers[0])


class Workers(Part):
    needs = (Feature.WORKERS,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._count = run.plan.request.workers or 0
        self._epochs: weakref.WeakSet[_LoadingAhead] = weakref.WeakSet()
        self._left_alone: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._saw_loader = False

    @instead_of(*NEW_ITERATOR)
    def _new_iterator(
        self, torchs: Callable[..., Any], loader: DataLoader[Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._torchs_iterator = torchs
        iterator = None if args or kwargs else self._iterator_for(loader)
        return torchs(loader, *args, **kwargs) if iterator is None else iterator

    def _iterator_for(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        """None leaves the loader to torch."""
        self._saw_loader = True
        if isinstance(loader.dataset, IterableDataset):
            self.leave_alone(loader, "it is an IterableDataset, whose order depends on the number of workers")
        elif loader.persistent_workers:  # it would keep our iterator after the run
            self.leave_alone(loader, f"it keeps {loader.num_workers} workers of its own")
        elif loader.num_workers:  # its dataset is meant for workers
            if loader.num_workers < self._count:
                self.note_loaded_ahead(loader, drew_random_numbers=False)
            return self.with_workers(copy.copy(loader), loader.pin_memory)
        elif sys.platform != "linux":
            self.leave_alone(loader, "only on Linux can a worker safely start as a copy of this process")
        elif loader not in self._left_alone:
            self._epochs.add(epoch := _LoadingAhead(loader, self))
            return epoch
        return None

    def with_workers(self, loader: DataLoader[Any], wants_pinning: bool) -> Iterator[Any]:
        loader.num_workers = max(self._count, loader.num_workers)
        loader.pin_memory = self.run.plan.device == "cuda" or (
            wants_pinning and torch.accelerator.is_available()
        )
        with warnings.catch_warnings():  # more workers than cores can pay, where loading waits for a disk
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return self._torchs_iterator(loader)

    def note_loaded_ahead(self, loader: DataLoader[Any], drew_random_numbers: bool) -> None:
        self.run.facts["workers"], name = f"{self._count}, loading ahead", type(loader.dataset).__name__
        if drew_random_numbers:
            message = (
                f"{name} draws random numbers, and workers draw different ones. Its augmentation is as random as "
                "before, but later draws, such as dropout and the next shuffle, differ from a run without --workers. "
                "To repeat a run exactly, keep the same --workers."
            )
            self.run.findings.note("workers-random", message, name)

    def leave_alone(self, loader: DataLoader[Any], reason: str) -> None:
        self._left_alone.add(loader)
        name = type(loader.dataset).__name__
        message = f"The DataLoader of {name} loads as it does without --workers, because {reason}."
        self.run.findings.note("workers-unsuited", f"{message} Change that, or leave out --workers.", name)

    def restore(self) -> None:
        for epoch in list(self._epochs):
            epoch.stop()

    def conclude(self, error: BaseException | None) -> None:
        if not self._saw_loader and error is None:
            message = (
                "--workers saw no plain DataLoader start. Start its loop inside the cell, or leave it out."
            )
            self.run.findings.note("option-unused", message, "workers")
