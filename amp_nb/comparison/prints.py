"""Says which trial a cell's prints come from, and shows them only once for each line that is tried."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TextIO


class _Stream:
    """A logger may keep it after the trial, and then it only passes text on."""

    def __init__(self, stream: TextIO, may_write: Callable[[], bool]) -> None:
        self._stream, self._may_write = stream, may_write

    def write(self, text: str) -> int:
        return self._stream.write(text) if not text or self._may_write() else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Prints:
    def __init__(self) -> None:
        self._tried: set[str] = set()
        self._muted = False
        self._heading = ""
        self._stdout = sys.stdout

    def start_trial(self, stack: ExitStack, label: str) -> None:
        stack.callback(self._end_trial, sys.stdout, sys.stderr)
        self._muted, self._heading, self._stdout = label in self._tried, f"--- {label} ---\n", sys.stdout
        self._tried.add(label)
        sys.stdout, sys.stderr = (_Stream(each, self._may_write) for each in (sys.stdout, sys.stderr))

    def _end_trial(self, stdout: TextIO, stderr: TextIO) -> None:
        self._muted, self._heading = False, ""
        sys.stdout, sys.stderr = stdout, stderr

    def _may_write(self) -> bool:
        if self._heading and not self._muted:
            heading, self._heading = self._heading, ""
            print(heading, end="", file=self._stdout, flush=True)
        return not self._muted
