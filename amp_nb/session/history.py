"""What outlives a run in this process: the default request and the latest reports."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request

if TYPE_CHECKING:
    from amp_nb.views.history import History

HISTORY_LENGTH = 20


class KernelState:
    def __init__(self) -> None:
        self.default = Request()
        self.every_cell = False  # whether `%amp on` is in effect
        self.last: Report | Comparison | None = None
        self.shown: Report | None = None  # the running cell's latest frame, or the last run
        self.history: deque[Report] = deque(maxlen=HISTORY_LENGTH)
        self.run_count = 0  # the number of the latest run
        self._numbers: list[int] = []  # of the reports in the history
        self._cells: dict[str, None] = {}  # the digest of every cell that has run, in order
        self.listeners: list[Callable[[], None]] = []
        self._postponed: Callable[[], None] | None = None

    def postpone(self, record: Callable[[], None]) -> None:
        """A decorated step function makes its report only when someone asks for it."""
        self._postponed = record

    def settled(self) -> "KernelState":
        record, self._postponed = self._postponed, None
        if record is not None:
            record()
        return self

    def set_default(self, request: Request) -> None:
        self.default = request
        self._notify()

    def set_every_cell(self, on: bool) -> None:
        self.every_cell = on
        self._notify()

    def runs(self) -> "History":
        """The history. A run keeps its number, and a cell its letter, for as long as the kernel lives."""
        from amp_nb.views.history import History

        numbered = self._numbered()
        return History([run for _, run in numbered], [number for number, _ in numbered], list(self._cells))

    def show(self, frame: Report) -> None:
        self.shown = frame
        self._notify()

    def record(self, result: Report | Comparison, replacing: Report | None = None) -> None:
        """Keep a finished result. `replacing` is an earlier report of the same, resumed run."""
        runs = result.runs if isinstance(result, Comparison) else (result,)
        kept = [each for each in self._numbered() if each[1] is not replacing]
        resumed = [number for number, earlier in self._numbered() if earlier is replacing]
        for run in runs:
            if not resumed:
                self.run_count += 1
            kept.append((resumed.pop() if resumed else self.run_count, run))
            if run.cell:
                self._cells.setdefault(run.cell)
        self._keep(kept)
        self.last, self._postponed = result, None
        self.shown = runs[-1] if runs else self.shown
        self._notify()

    def clear_history(self, up_to: int | None = None) -> None:
        """Forget every run, or those up to this number."""
        self._keep([each for each in self._numbered() if up_to is not None and each[0] > up_to])
        self._notify()

    def _numbered(self) -> list[tuple[int, Report]]:
        return list(zip(self._numbers, self.history, strict=False))

    def _keep(self, numbered: list[tuple[int, Report]]) -> None:
        latest = numbered[-HISTORY_LENGTH:]
        self._numbers = [number for number, _ in latest]
        self.history = deque((run for _, run in latest), maxlen=HISTORY_LENGTH)

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()


STATE = KernelState()
