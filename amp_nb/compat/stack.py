"""Looks up the call stack, and takes amp_nb's frames out of a traceback."""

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


def with_causes(error: BaseException) -> Iterator[BaseException]:
    errors = [error]
    for each in errors:
        yield each
        errors += [x for x in (each.__cause__, each.__context__) if x is not None and x not in errors]


def drop_own_frames(error: BaseException) -> None:
    """The last frame of an error stays, as it shows the op that raised. That of a Stop shows nothing."""
    for each in with_causes(error):
        entry = each.__traceback__
        while entry is not None and (following := entry.tb_next) is not None:
            is_needed = following.tb_next is None and isinstance(each, Exception)
            if following.tb_frame.f_code.co_filename.startswith(PACKAGE) and not is_needed:
                clear_frame(following.tb_frame)  # the frame that it called still links to it
                entry.tb_next = following.tb_next
            else:
                entry = following


def clear_frame(frame: FrameType) -> bool:
    try:
        frame.clear()
    except RuntimeError:  # it is still running
        return False
    _ = frame.f_locals  # before Python 3.13 this is a copy, which only reading it brings up to date
    return True
