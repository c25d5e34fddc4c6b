"""The folder through which the kernel and its workers talk. Nothing listens on a port."""

import mmap
import pickle
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amp_nb.spec.plan import Plan

_LENGTH = struct.Struct("<Q")
ACTIVITY, PASSES, FINISHED = range(3)
_FIELDS = 3


@dataclass
class Job:
    """All that a worker needs besides the variables."""

    plan: Plan
    filename: str
    digest: str | None
    sources: dict[str, list[str]]  # of this cell and of the cells that define its functions
    submodules: list[str]
    reads_gradients: bool
    timeout: float
    random_state: dict[str, Any]
    settings: dict[str, Any]
    scale: dict[str, Any] | None


class SharedFolder:
    def __init__(self, folder: Path, ranks: int) -> None:
        self.path, self.ranks = folder, ranks
        self.job, self.variables, self.results = folder / "job", folder / "variables", folder / "results"
        self._read = [0] * ranks
        path = folder / "counters"
        if not path.exists():
            path.write_bytes(bytes(8 * _FIELDS * ranks))
        # Shared memory, so that counting costs a rank nothing and a frozen one can still be read.
        with path.open("r+b") as file:
            self._counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def count(self, rank: int, field: int) -> None:
        self._counters[rank * _FIELDS + field] += 1

    def counts(self, field: int) -> list[int]:
        return self._counters[field::_FIELDS].tolist()

    def stack_file(self, rank: int) -> Path:
        return self.path / f"stack{rank}"

    def post(self, rank: int, kind: str, content: Any) -> None:
        data = pickle.dumps((kind, content))
        with (self.path / f"messages{rank}").open("ab") as file:
            file.write(_LENGTH.pack(len(data)) + data)

    def new_messages(self, rank: int) -> Iterator[tuple[str, Any]]:
        path = self.path / f"messages{rank}"
        if not path.exists() or path.stat().st_size == self._read[rank]:
            return
        with path.open("rb") as file:
            file.seek(self._read[rank])
            while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(header)
                if len(data := file.read(length)) < length:
                    return  # still being written
                self._read[rank] = file.tell()
                yield pickle.loads(data)
