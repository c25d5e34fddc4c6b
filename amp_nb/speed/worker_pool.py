"""Worker processes that load one DataLoader's batches ahead of the loop, and stay between epochs.

The sampler still runs in the cell's process, and every batch is remembered by its indices until it has arrived.
So the loop can go back to loading for itself at any moment, and miss nothing.
"""

import io
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from amp_nb.backends.base import Backend
from amp_nb.compat.loaders import iterator_with_workers, start_next_epoch, stop_workers
from amp_nb.spec.runtime import Runtime
from amp_nb.speed.dataset_state import DatasetState
from amp_nb.state.containers import map_tensors
from amp_nb.state.random_state import RandomState

MAX_RESTARTS_PER_EPOCH = 2
MAX_COPIED_BYTES = 2**20


def global_random_state() -> bytes:
    state = RandomState.capture(Backend(Runtime()))  # no device's: a worker must not touch one
    return pickle.dumps((state.python, state.numpy, state.cpu.numpy()))


class Epoch:
    """One pass over a sampler, which may be read ahead."""

    def __init__(self, sampler: Iterator[Any], most_ahead: int | None) -> None:
        self._sampler, self._most_ahead = sampler, most_ahead
        self._error: Exception | None = None
        self.pending: deque[Any] = deque()  # the indices of each batch that is drawn and not yet given
        self.drawn = 0
        self.had_workers = False

    @property
    def given(self) -> int:
        return self.drawn - len(self.pending)

    def draw(self) -> bool:
        """The sampler's end, or its error, is kept for the batch at which the loop would have met it."""
        if self._error is None:
            try:
                self.pending.append(next(self._sampler))
                self.drawn += 1
            except Exception as error:
                self._error = error
        return self._error is None

    def take(self) -> Any:
        if not self.pending and not self.draw():
            assert self._error is not None
            error, self._error = self._error, StopIteration()
            raise error
        return self.pending.popleft()

    def ahead(self) -> Iterator[Any]:
        yield from list(self.pending)
        while (self._most_ahead is None or self.drawn < self._most_ahead) and self.draw():
            yield self.pending[-1]


class Loaded(NamedTuple):
    batch: Any
    drew_random_numbers: bool = False
    obstacle: str | None = None


class _WithoutTensors(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise pickle.PicklingError("it has a tensor that requires grad")
        is_array = type(value).__name__ == "ndarray" and getattr(value, "dtype", None) != "O"
        return "" if is_array or isinstance(value, torch.Tensor) else None


class _Batches(Dataset[Loaded]):
    """Runs in a worker: it loads a batch as the loader would, and checks that a copy of the dataset was enough."""

    def __init__(self, fetcher: Any, state: DatasetState) -> None:
        self._fetcher, self._state = fetcher, state
        self._is_first = True

    def __getitem__(self, indices: Any) -> Loaded:
        is_first, self._is_first = self._is_first, False
        before = global_random_state() if is_first else None
        batch = self._fetcher.fetch(indices)
        if name := self._state.changed():
            if not (is_first and self._state.was_only_set_up()):
                return Loaded(
                    None, obstacle=f"loading changes {name}, and a worker would change only its copy"
                )
            self._state = DatasetState(self._fetcher.dataset, self._fetcher.collate_fn)
        try:  # torch would wait for ever for a batch that cannot be sent
            _WithoutTensors(io.BytesIO()).dump(batch)
        except Exception as error:
            return Loaded(None, obstacle=f"a batch cannot be sent from a worker ({_summary(error)})")
        return Loaded(batch, is_first and global_random_state() != before)


class _Feed:
    """The sampler of the workers' own DataLoader."""

    def __init__(self) -> None:
        self.epoch: Epoch | None = None

    def __iter__(self) -> Iterator[Any]:
        return self.epoch.ahead() if self.epoch else iter(())


def _summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1][:120]  # a worker's error has its traceback first


def _unchanged(loaded: Loaded) -> Loaded:
    return loaded


def _out_of_shared_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Each shared tensor holds a file open, and a loop that collects its labels would run out of them."""
    is_small = tensor.layout is torch.strided and tensor.nbytes <= MAX_COPIED_BYTES
    return tensor.clone() if is_small and tensor.is_shared() else tensor


class WorkerPool:
    def __init__(self, count: int, pins_memory: bool) -> None:
        self._count, self._pins_memory = count, pins_memory
        self.obstacle: str | None = None  # why the loop has to load for itself
        self._closed = False
        self._feed = _Feed()
        self._workers: tuple[DataLoader[Loaded], Any, DatasetState] | None = None
        self._restarts = 0

    def load(self, epoch: Epoch, fetcher: Any, seed: int) -> Loaded | None:
        """The epoch's next batch; None if the caller has to load it, or to find that there is none."""
        if self._closed or (epoch.had_workers and epoch is not self._feed.epoch):
            return None  # the workers have gone over to a newer iterator of the same loader
        try:
            self._serve(epoch, fetcher, seed)
            if self._workers is None:
                return None
            loaded: Loaded = next(self._workers[1])
        except StopIteration:
            return None
        except Exception as error:  # if it is the dataset's own, it comes again when the caller loads
            loaded = Loaded(None, obstacle=f"it failed in a worker ({_summary(error)})")
        if loaded.obstacle:
            self.refuse(loaded.obstacle)
            return None
        epoch.take()
        return loaded._replace(batch=map_tensors(loaded.batch, _out_of_shared_memory))

    def _serve(self, epoch: Epoch, fetcher: Any, seed: int) -> None:
        """Have workers with a true copy of the dataset load this epoch."""
        is_new = epoch is not self._feed.epoch
        self._feed.epoch, epoch.had_workers = epoch, True
        if is_new:
            self._restarts = 0
        if self._workers is not None:
            loader, iterator, state = self._workers
            name = state.changed(in_full=is_new)
            if name is None:
                if is_new:
                    start_next_epoch(iterator, loader)
                return
            self._stop()
            self._restarts += not is_new
            if self._restarts > MAX_RESTARTS_PER_EPOCH:
                self.refuse(f"the loop keeps changing {name}, which the workers would not see")
                return
        self._start(fetcher, seed + epoch.given)

    def _start(self, fetcher: Any, seed: int) -> None:
        state = DatasetState(fetcher.dataset, fetcher.collate_fn)
        if state.obstacle:
            self.refuse(state.obstacle)
            return
        loader = DataLoader(
            _Batches(fetcher, state),
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,  # type: ignore[arg-type]
            num_workers=1,
            pin_memory=self._pins_memory,
            persistent_workers=True,
            multiprocessing_context="fork",  # a class that a cell defines exists in no other kind of process
            generator=torch.Generator().manual_seed(seed),
        )
        loader.num_workers = self._count  # only now, or it would warn about more workers than cores
        self._workers = loader, iterator_with_workers(loader), state

    def refuse(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.close()

    def close(self) -> None:
        self._closed, self._feed.epoch = True, None
        self._stop()

    def _stop(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            stop_workers(workers[1])
