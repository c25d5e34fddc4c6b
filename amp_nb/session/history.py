"""What outlives a run in this process: the default request and the latest reports."""

from collections import deque
from collections.abc import Callable

from amp_nb.spec.report import Comparison, Report
from amp_nb.spec.request import Request

HISTORY_LENGTH = 20


class KernelState:
    def __init__(self) -> None:
        self.default = Request()
        self.last: Report | Comparison | None = None
        self.shown: Report | None = None  # the running cell's latest frame, or the last run
        self.history: deque[Report] = deque(maxlen=HISTORY_LENGTH)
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

    def show(self, frame: Report) -> None:
        self.shown = frame
        self._notify()

    def record(self, result: Report | Comparison, replacing: Report | None = None) -> None:
        """Keep a finished result. `replacing` is an earlier report of the same, resumed run."""
        runs = result.runs if isinstance(result, Comparison) else (result,)
        for index, earlier in enumerate(self.history):
            if earlier is replacing:
                del self.history[index]
                break
        self.last, self._postponed = result, None
        self.history.extend(runs)
        self.shown = runs[-1] if runs else self.shown
        self._notify()

    def clear_history(self) -> None:
        self.history.clear()
        self._notify()

    def _notify(self) -> None:
        for listener in list(self.listeners):
            listener()


STATE = KernelState()
