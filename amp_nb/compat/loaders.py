"""The private parts of a DataLoader's iterator: where it stands, and how it loads a batch."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from amp_nb.compat.features import Feature, private

_BASE = "torch.utils.data.dataloader._BaseDataLoaderIter"
_IN_PROCESS = "torch.utils.data.dataloader._SingleProcessDataLoaderIter"
_WITH_WORKERS = "torch.utils.data.dataloader._MultiProcessingDataLoaderIter"
PRIVATE_NAMES = {
    Feature.WORKERS: (
        "torch.utils.data.DataLoader._get_iterator",
        f"{_BASE}._next_index",
        f"{_BASE}()._base_seed",
        f"{_BASE}()._dataset",
        f"{_BASE}()._drop_last",
        f"{_BASE}()._index_sampler",
        f"{_BASE}()._num_workers",
        f"{_BASE}()._num_yielded",
        f"{_BASE}()._sampler_iter",
        f"{_IN_PROCESS}._next_data",
        f"{_IN_PROCESS}()._dataset_fetcher",
        f"{_WITH_WORKERS}._shutdown_workers",
    )
}

NEW_ITERATOR = (DataLoader, "_get_iterator")
_InProcess: Any = private(_IN_PROCESS, object)


# Every run reads the next five, so they answer "unknown" where a name has moved.
def batches_given(iterator: object) -> int:
    return getattr(iterator, "_num_yielded", 0)


def batches_in_all(iterator: Any) -> int | None:
    """None for a stream or a sampler of unknown length."""
    try:
        if not is_iterable_style(iterator):
            return len(iterator)
        whole, rest = divmod(len(iterator._dataset), nominal_batch_size(iterator) or 1)
        return whole + bool(rest and not iterator._drop_last)
    except (AttributeError, TypeError, NotImplementedError):
        return None


def nominal_batch_size(iterator: object) -> int | None:
    size = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def is_iterable_style(iterator: object) -> bool:
    return isinstance(getattr(iterator, "_dataset", None), IterableDataset)


def worker_count(iterator: object) -> int:
    return getattr(iterator, "_num_workers", 0)


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


class InProcessIterator(_InProcess):
    """torch's iterator for `num_workers=0`, with its steps under names that a subclass can use."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.indices: Iterator[Any] = self._sampler_iter  # each item says what goes into one batch
        self.fetcher: Any = self._dataset_fetcher  # fetcher.fetch(item) loads and collates it
        self.seed = int(self._base_seed)  # drawn for workers by every iterator, with or without them

    def _next_data(self) -> Any:
        return self.next_batch()

    def _next_index(self) -> Any:
        return self.next_indices()

    def next_indices(self) -> Any:
        return next(self.indices)

    def next_batch(self) -> Any:
        return super()._next_data()
