"""What runs in a worker process: it loads a batch as the loader would, and checks that its copy was enough."""

import io
import pickle
import warnings
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from amp_nb.backends.base import Backend
from amp_nb.spec.runtime import Runtime
from amp_nb.speed.dataset_copy import DatasetCopy
from amp_nb.state.containers import tensors_in
from amp_nb.state.random_state import RandomState

_HOST = Backend(Runtime())  # a worker must not touch a device


class Loaded(NamedTuple):
    batch: Any
    drew_random_numbers: bool = False
    obstacle: str | None = None


def global_random_state() -> bytes:
    state = RandomState.capture(_HOST)
    return pickle.dumps((state.python, state.numpy, state.cpu.numpy()))


def _bytes_of(batch: Any) -> bytes:
    return pickle.dumps([each.tolist() for each in tensors_in(batch)] or batch)


class _WithoutTensors(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise pickle.PicklingError("it has a tensor that requires grad")
        is_array = type(value).__name__ == "ndarray" and getattr(value, "dtype", None) != "O"
        return "" if is_array or isinstance(value, torch.Tensor) else None


class WorkerBatches(Dataset[Loaded]):
    def __init__(self, fetcher: Any, copy: DatasetCopy) -> None:
        self._fetcher, self._copy = fetcher, copy
        self._is_first = True

    def __getitem__(self, indices: Any) -> Loaded:
        is_first, self._is_first = self._is_first, False
        if is_first:
            self._copy.protect_large_arrays()
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        before, start = global_random_state(), RandomState.capture(_HOST) if is_first else None
        batch = self._fetcher.fetch(indices)
        if name := self._copy.change():
            fresh = DatasetCopy(self._fetcher.dataset, self._fetcher.collate_fn) if is_first else None
            if start is not None and fresh is not None and fresh.obstacles:  # it has opened a file of its own
                self._copy = fresh
                start.restore(_HOST)
                if (again := self[indices]).obstacle or _bytes_of(again.batch) == _bytes_of(batch):
                    return again
                return Loaded(
                    None, obstacle="it reads on from where it stopped, and each worker would start anew"
                )
            return Loaded(None, obstacle=f"loading changes {name}, and a worker would change only its copy")
        try:  # torch would wait for ever for a batch that cannot be sent
            _WithoutTensors(io.BytesIO()).dump(batch)
        except Exception as error:
            return Loaded(None, obstacle=f"a batch cannot be sent from a worker ({str(error)[:120]})")
        return Loaded(batch, global_random_state() != before)
