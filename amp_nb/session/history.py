"""What outlives a run in this process: the default request and the latest reports."""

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
        self.before_off: Request | None = None  # the default that `%amp off` has just replaced with fp32
        self.last: Report | Comparison | None = None
        self.shown: Report | None = None  # the running cell's latest frame, or the last run
        self.on_change: Callable[[], None] = lambda: None
        self._runs: dict[int, Report] = {}  # by their numbers
        self._run_count = 0
        self._brief: Report | None = None
        self._cells: dict[str, None] = {}  # the digest of every cell that has run, in order
        self._postponed: Callable[[], None] | None = None

    @property
    def history(self) -> list[Report]:
        return list(self._runs.values())

    def postpone(self, record: Callable[[], None]) -> None:
        """A decorated step function makes its report only when someone asks for it."""
        self._postponed = record

    def settled(self) -> "KernelState":
        record, self._postponed = self._postponed, None
        if record is not None:
            record()
        return self

    def set_default(self, request: Request, every_cell: bool = False) -> None:
        self.default, self.every_cell, self.before_off = request, every_cell, None
        self.on_change()

    def runs(self) -> "History":
        """The history. A run keeps its number, and a cell its letter, for as long as the kernel lives."""
        from amp_nb.views.history import History

        return History(self._runs.values(), self._runs, self._cells)

    def show(self, frame: Report) -> None:
        self.shown = frame
        self.on_change()

    def record(
        self, result: Report | Comparison, replacing: Report | None = None, is_brief: bool = False
    ) -> None:
        """Keep a finished result. `replacing` is an earlier report of the same, resumed run.

        Of the brief runs that `%amp on` makes all day only the latest stays, and it pushes no other run out.
        """
        runs = result.runs if isinstance(result, Comparison) else (result,)
        kept = {number: run for number, run in self._runs.items() if run is not replacing}
        resumed = self._runs.keys() - kept.keys()
        if is_brief:
            kept = {number: run for number, run in kept.items() if run is not self._brief}
            self._brief = runs[0]
        for run in runs:
            if not resumed:
                self._run_count += 1
            kept[resumed.pop() if resumed else self._run_count] = run
            if run.cell:
                self._cells.setdefault(run.cell)
        room = HISTORY_LENGTH + any(run is self._brief for run in kept.values())
        self._runs = dict(list(kept.items())[-room:])
        self.last, self._postponed = result, None
        self.shown = runs[-1] if runs else self.shown
        self.on_change()

    def clear_history(self) -> None:
        self._runs = {}
        self.on_change()


STATE = KernelState()
