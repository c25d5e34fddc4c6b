"""Looks up the call stack."""

import os
import sys
from collections.abc import Iterator
from itertools import dropwhile, islice
from types import FrameType

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first, from the caller's own by default."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller(skipping: str | tuple[str, ...] = PACKAGE) -> FrameType:
    """The innermost frame outside these folders, or else the outermost."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(skipping):
        frame = frame.f_back
    return frame


def module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def callers_of_op() -> Iterator[FrameType]:
    """For code inside a dispatch mode: the frames that led to the op."""
    return islice(dropwhile(lambda each: each.f_code.co_name != "__torch_dispatch__", frames()), 1, None)
