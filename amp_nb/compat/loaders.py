"""The private parts of a DataLoader's iterator: where it stands, and how it loads a batch."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, dataloader

PRIVATE_NAMES = (
    "torch.utils.data.DataLoader._get_iterator",
    "torch.utils.data.dataloader._SingleProcessDataLoaderIter._next_data",
    "torch.utils.data.dataloader._SingleProcessDataLoaderIter._next_index",
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers",
)

NEW_ITERATOR = (DataLoader, "_get_iterator")


def batches_given(iterator: Any) -> int:
    return iterator._num_yielded


def batches_in_all(iterator: Any) -> int | None:
    """None for a stream or a sampler of unknown length."""
    try:
        if not is_iterable_style(iterator):
            return len(iterator)
        whole, rest = divmod(len(iterator._dataset), nominal_batch_size(iterator) or 1)
        return whole + bool(rest and not iterator._drop_last)
    except (TypeError, NotImplementedError):
        return None


def nominal_batch_size(iterator: Any) -> int | None:
    size = getattr(iterator._index_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def is_iterable_style(iterator: Any) -> bool:
    return isinstance(iterator._dataset, IterableDataset)


def worker_count(iterator: Any) -> int:
    return iterator._num_workers


def iterator_with_workers(loader: DataLoader[Any]) -> Any:
    """As `iter(loader)`, without the warning about more workers than cores, which waiting on I/O can use."""
    return dataloader._MultiProcessingDataLoaderIter(loader)


def start_next_epoch(iterator: Any, loader: DataLoader[Any]) -> None:
    iterator._reset(loader)


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


class InProcessIterator(dataloader._SingleProcessDataLoaderIter):
    """torch's iterator for `num_workers=0`, with its steps under names that a subclass can use."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.indices: Iterator[Any] = self._sampler_iter  # each item says what goes into one batch
        self.fetcher: Any = self._dataset_fetcher  # fetcher.fetch(item) loads and collates it
        self.seed = int(self._base_seed)  # drawn for workers by every iterator, with or without them

    def _next_data(self) -> Any:
        __tracebackhide__ = True
        return self.next_batch()

    def _next_index(self) -> Any:
        return self.next_indices()

    def next_indices(self) -> Any:
        return next(self.indices)

    def next_batch(self) -> Any:
        __tracebackhide__ = True
        return super()._next_data()
