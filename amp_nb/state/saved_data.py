"""Copies of tensors, arrays and tables in host memory. Views of the same memory share one copy."""

import sys
import zlib
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from amp_nb.compat.tensors import is_dense, version

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Anything larger that belongs to no model or optimizer is a data set, and is watched instead of copied.
MAX_BYTES_EACH, MAX_BYTES_IN_ALL = 256 * 2**20, 2**30
FINGERPRINT_VALUES = 2**20


class SavedData:
    def __init__(self) -> None:
        self.undo: list[Callable[[], object]] = []
        self.mapped_files: list[str] = []  # the variables that map a writable file too large to copy
        self._bytes = 0
        self._copied: dict[object, object] = {}  # with the owner of that memory, to keep its address in use
        self._watched: list[tuple[str, Callable[[], object], object]] = []

    def changed_without_a_copy(self) -> list[str]:
        return sorted({name for name, look, before in self._watched if look() != before})

    def add_tensor(self, name: str, tensor: Tensor, at_any_size: bool) -> None:
        data = tensor.data
        if _has_plain_storage(data):
            storage = data.untyped_storage()
            key = data.device, storage.data_ptr(), storage.nbytes()
            if key in self._copied:
                return
            is_all_of_it = at_any_size and storage.nbytes() <= data.numel() * data.element_size()
            if is_all_of_it or self._has_room(storage.nbytes()):
                self._copied[key] = storage
                self.undo.append(partial(_restore_storage, storage, _as_bytes(storage).to("cpu", copy=True)))
                return
        if at_any_size or self._has_room(data.numel() * data.element_size()):
            self.undo.append(partial(_restore_values, data, data.to("cpu", copy=True)))
        else:
            self._watch(name, partial(version, tensor))

    def add_if_data(self, name: str, value: Any) -> bool:
        """Save a NumPy array, a pandas table or a buffer of Python's own. Returns whether it is one."""
        numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
        if numpy and type(value) in (numpy.ndarray, numpy.memmap):
            self._add_array(name, value)
        elif pandas and type(value) in (pandas.DataFrame, pandas.Series):
            if self._has_room(int(pandas.DataFrame(value).memory_usage().sum())):
                self.undo.append(partial(_restore_table, value, value.copy()))
            else:
                self._watch(name, partial(_table_fingerprint, value))
        elif type(value) in (bytearray, array):
            if self._has_room(len(value) * getattr(value, "itemsize", 1)):
                self.undo.append(partial(_restore_buffer, value, value[:]))
            else:
                self._watch(name, partial(zlib.crc32, value))
        else:
            return False
        return True

    def _add_array(self, name: str, view: "NDArray[Any]") -> None:
        whole = _owner_of(view)
        if not view.flags.writeable or id(whole) in self._copied:
            return
        for each in (whole, view):
            if each.flags.writeable and self._has_room(each.nbytes):
                self._copied[id(each)] = each
                self.undo.append(partial(_restore_array, each, each.copy()))
                return
        if getattr(whole, "mode", None) in ("r+", "w+"):
            self.mapped_files.append(name)
        self._watch(name, partial(_array_fingerprint, view))

    def _has_room(self, size: int) -> bool:
        """Takes the room, if there is any."""
        fits = size <= MAX_BYTES_EACH and (size < 2**16 or self._bytes + size <= MAX_BYTES_IN_ALL)
        self._bytes += size if fits else 0
        return fits

    def _watch(self, name: str, look: Callable[[], object]) -> None:
        self._watched.append((name, look, look()))


def _has_plain_storage(data: Tensor) -> bool:
    return is_dense(data) and not data.is_quantized and data.device.type in ("cpu", "cuda", "xpu")


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore_storage(storage: torch.UntypedStorage, saved: Tensor) -> None:
    if storage.nbytes() < len(saved):
        storage.resize_(len(saved))
    now = _as_bytes(storage)[: len(saved)]
    # Host memory may be read-only or mapped from a file, so it is written to only if it has changed.
    if not (now.is_cpu and torch.equal(now, saved)):
        now.copy_(saved)


def _restore_values(data: Tensor, saved: Tensor) -> None:
    if is_dense(saved):
        now = data.cpu()
        if torch.equal(now, saved) or bool(((now == saved) | (now.isnan() & saved.isnan())).all()):
            return
    with torch.inference_mode(data.is_inference()):
        data.copy_(saved)


def _owner_of(view: "NDArray[Any]") -> "NDArray[Any]":
    owner, base = view, view.base
    while base is not None:  # a strided window has a helper object between itself and its array
        owner = base if isinstance(base, sys.modules["numpy"].ndarray) else owner
        base = getattr(base, "base", None)
    return owner


def _restore_array(target: "NDArray[Any]", saved: "NDArray[Any]") -> None:
    if target.dtype.hasobject or not sys.modules["numpy"].array_equal(target, saved):
        target[...] = saved


def _array_fingerprint(values: "NDArray[Any]") -> int:
    return zlib.crc32(values.flat[:: values.size // FINGERPRINT_VALUES + 1].tobytes())


def _restore_buffer(buffer: Any, saved: Any) -> None:
    if buffer != saved:
        buffer[:] = saved


def _restore_table(table: Any, saved: Any) -> None:
    with suppress(RuntimeError, TypeError, ValueError):  # a table may hold arrays, which have no plain ==
        if table.equals(saved):
            return
    type(table).__init__(table, saved.copy())
    table.attrs = saved.attrs


def _table_fingerprint(table: Any) -> tuple[object, int]:
    rows = table.iloc[:: len(table) // 1000 + 1]
    return table.shape, zlib.crc32(rows.to_csv().encode(errors="replace"))
