"""The latest runs, side by side."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

from amp_nb.spec.errors import AmpError
from amp_nb.spec.report import Report, history_to_json
from amp_nb.spec.significance import MIN_TIMED_STEPS, speedup, within_noise
from amp_nb.views import losses, units
from amp_nb.views.blocks import (
    Piece,
    View,
    arguments,
    card,
    heading,
    join,
    muted,
    paragraph,
    stack,
    table,
    tagged,
)
from amp_nb.views.compared import claimed_speedup, memory_is_activations
from amp_nb.views.summary_card import status_badge

_HEADERS = ("run", "cell", "settings", "steps", "step time", "speed", "memory", "skipped", "recent loss")
_COLUMNS = (
    *("label", "precision", "device", "cell", "status", "emulated", "steps", "skipped_steps"),
    *("step_ms", "loss", "loss_scale", "metric", "memory_bytes", "seconds"),
)


class History(Sequence[Report]):
    """Reports, oldest first. It displays as a table.

    `numbers` label the runs, and count from 1 by default. A cell's letter is its digest's place in `cells`.
    """

    def __init__(
        self, reports: Iterable[Report] = (), numbers: Iterable[int] = (), cells: Iterable[str] = ()
    ) -> None:
        self._reports = tuple(reports)
        self._numbers = tuple(numbers) or tuple(range(1, len(self._reports) + 1))
        self._cells = list(dict.fromkeys([*cells, *(each.cell for each in self._reports if each.cell)]))

    def __len__(self) -> int:
        return len(self._reports)

    @overload
    def __getitem__(self, index: int) -> Report: ...
    @overload
    def __getitem__(self, index: slice) -> "History": ...
    def __getitem__(self, index: int | slice) -> "Report | History":
        if isinstance(index, slice):
            return History(self._reports[index], self._numbers[index], self._cells)
        return self._reports[index]

    def to_json(self) -> str:
        """Every report in full, with a format version."""
        return history_to_json(list(self._reports))

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with one row for each run."""
        try:
            import pandas
        except ImportError:
            raise AmpError("to_dataframe() needs pandas. Install it, or use to_json().") from None
        rows = [[getattr(report, column) for column in _COLUMNS] for report in self._reports]
        return pandas.DataFrame(rows, columns=_COLUMNS, index=pandas.Index(self._numbers, name="run"))

    def table(self, latest: int = 0) -> View:
        """The table with no frame around it: every run, or only the latest few."""
        if not self._reports:
            return paragraph(muted("No runs yet. Put %%amp on the first line of a training cell and run it."))
        several_devices = len({report.device for report in self._reports}) > 1
        rows = [
            (
                muted(f"#{self._numbers[index]}"),
                muted(_letters(self._cells.index(report.cell))) if report.cell else "",
                _settings(report, several_devices),
                f"{report.steps:,}",
                units.milliseconds(report.step_ms),
                self._speed(index),
                "" if memory_is_activations(report) else units.size(report.memory_bytes),
                f"{report.skipped_steps:,}" if report.loss_scale is not None or report.skipped_steps else "",
                losses.headline(report),
            )
            for index, report in enumerate(self._reports)
        ]
        shown = rows[-latest:]
        caveat = "Separate runs also differ by the machine's load. %%amp compare is the fair test."
        has_speeds = any("of #" in join(row[_HEADERS.index("speed")]).text for row in shown)
        return stack(
            table(_HEADERS, shown, right=_HEADERS[3:]), paragraph(muted(caveat if has_speeds else ""))
        )

    def view(self) -> View:
        return card(heading("History", units.counted(len(self), "run")), self.table())

    def _speed(self, index: int) -> Piece:
        """This run against the first fp32 run of the same work, or else against the first run of it."""
        report = self._reports[index]
        if "compare" in report.details:  # compare has timed it against its own baseline
            is_baseline = report.details["compare"].get("speedup") == 1
            return "" if is_baseline else _wrappable(claimed_speedup(report), "in trial")
        peers = [i for i, other in enumerate(self._reports) if _comparable(report, other)]
        if len(peers) < 2:
            return ""
        first = min(peers, key=lambda i: self._reports[i].precision != "fp32")
        if first == index:
            return muted("baseline")
        baseline = self._reports[first]
        ratio = None if within_noise(baseline, report) else speedup(baseline, report)
        speed = muted("within noise") if ratio is None else f"{ratio:.2f}×"
        return _wrappable(speed, f"of #{self._numbers[first]}")

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return self.view().bundle()

    def __repr__(self) -> str:
        return self.view().text


def _wrappable(speed: Piece, against: str) -> View:
    """A speed and what it is measured against. A narrow page may break the line between them."""
    halves = (tagged("span", half, "white-space:nowrap") for half in (speed, muted(against)))
    return tagged("span", join(*halves), "white-space:normal") if speed else View()


def _comparable(one: Report, other: Report) -> bool:
    return bool(one.cell) and _work(one) == _work(other) and _timed(one) and _timed(other)


def _work(report: Report) -> tuple[object, ...]:
    processes = len(report.details.get("ranks", ())) or 1
    return report.cell, report.device, report.device_name, report.step_kind, processes


def _timed(report: Report) -> bool:
    if report.emulated or "compare" in report.details:  # --emulate previews results, not speed
        return False
    measured = bool(report.step_ms and report.step_ms_quartiles)
    return measured and report.status != "error" and report.timed_steps >= MIN_TIMED_STEPS


def _settings(report: Report, with_device: bool) -> View:
    label = report.label or report.precision
    ran = report.precision if label.split()[0] != report.precision else ""
    emulated = "emulated" if report.emulated and "--emulate" not in label else ""
    notes = join(ran, report.device if with_device else "", emulated, by=", ")
    # Otherwise one long option would push the figures out of view.
    line = arguments(" ".join(units.shorten(word, 32) for word in label.split(" ")))
    return join(line, muted(f"({notes.text})") if notes else "", status_badge(report))


def _letters(index: int) -> str:
    return (_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)
