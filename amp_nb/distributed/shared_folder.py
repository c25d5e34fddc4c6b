"""The folder through which the kernel and its workers talk. Nothing listens on a port."""

import mmap
import pickle
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from pathlib import Path
from typing import Any, BinaryIO

from amp_nb.precision.cures import SavedCure
from amp_nb.spec.plan import Plan
from amp_nb.spec.report import Report
from amp_nb.state.random_state import RandomState

_LENGTH = struct.Struct("<Q")


class Counter(IntEnum):
    """The numbers that each rank has in shared memory."""

    ACTIVITY = 0
    PASSES = auto()  # that needed every rank
    FINISHED = auto()
    POSITION = auto()  # this and the rest serve Stop
    WAITS_AT = auto()
    STOPS_ASKED = auto()
    STOPS_RAISED = auto()


_FIELDS = len(Counter)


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
    random_state: RandomState
    settings: dict[str, Any]
    scale: dict[str, Any] | None
    loaded_cures: list[SavedCure]  # from load_state_dict, and waiting for their model


@dataclass
class Outcome:
    """What a rank reports when the cell has ended or was stopped."""

    report: Report
    fingerprint: list[float]
    left: list[str]  # the variables that could not be sent back
    scale: dict[str, Any] | None
    cures: list[SavedCure] | None  # None if the cell called no model in 16 bits
    loaded_cures: list[SavedCure]


class SharedFolder:
    def __init__(self, folder: Path, ranks: int) -> None:
        self.path, self.ranks = folder, ranks
        self.job, self.variables, self.results = folder / "job", folder / "variables", folder / "results"
        self._read = [0] * ranks
        self._outboxes: dict[int, BinaryIO] = {}
        path = folder / "counters"
        if not path.exists():
            path.write_bytes(bytes(8 * _FIELDS * ranks))
        # Shared memory, so that counting costs a rank nothing and a frozen one can still be read.
        with path.open("r+b") as file:
            self._counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    def count(self, rank: int, field: Counter) -> None:
        self._counters[rank * _FIELDS + field] += 1

    def get(self, rank: int, field: Counter) -> int:
        return self._counters[rank * _FIELDS + field]

    def set(self, rank: int, field: Counter, value: int) -> None:
        self._counters[rank * _FIELDS + field] = value

    def counts(self, field: Counter) -> list[int]:
        return self._counters[field::_FIELDS].tolist()

    def stack_file(self, rank: int) -> Path:
        return self.path / f"stack{rank}"

    def post(self, rank: int, kind: str, content: object) -> None:
        data = pickle.dumps((kind, content))
        if rank not in self._outboxes:  # it stays open, since a rank may still print while Python shuts down
            self._outboxes[rank] = (self.path / f"messages{rank}").open("ab", buffering=0)
        self._outboxes[rank].write(_LENGTH.pack(len(data)) + data)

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
