"""Files that stay open across trials: those that the user opened earlier, and those that `logging` writes."""

import io
import logging
import os
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress


def _log_files() -> list[tuple[logging.Logger, logging.FileHandler]]:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    return [
        (logger, handler)
        for logger in loggers
        if isinstance(logger, logging.Logger)
        for handler in logger.handlers
        if isinstance(handler, logging.FileHandler)
    ]


def undo_appends_later(stack: ExitStack, files: Iterable[io.IOBase]) -> None:
    """When `stack` closes, each file is back at its length and position."""
    before = _log_files()
    stack.callback(_close_new_logs, before)
    for file in (*files, *(handler.stream for _, handler in before if handler.stream)):
        with suppress(OSError, ValueError):  # it is closed, or cannot seek
            file.flush()
            size = _length(file) if file.writable() else None
            stack.callback(_go_back, file, file.tell(), size)


def _length(file: io.IOBase) -> int | None:
    """None where cutting the file would do harm, as for a compressed one."""
    if isinstance(file, io.StringIO | io.BytesIO):
        return len(file.getvalue())
    buffered = getattr(file, "buffer", file)
    if not isinstance(getattr(buffered, "raw", buffered), io.FileIO) or file.fileno() <= 2:
        raise OSError
    found = os.fstat(file.fileno())
    return found.st_size if stat.S_ISREG(found.st_mode) else None


def _go_back(file: io.IOBase, position: int, size: int | None) -> None:
    with suppress(OSError, ValueError):
        file.flush()
        if size is not None and (_length(file) or 0) > size:
            file.truncate(size)
        file.seek(position)


def _close_new_logs(before: list[tuple[logging.Logger, logging.FileHandler]]) -> None:
    """Their files are about to go, and while they stayed, `logging.basicConfig` would do nothing."""
    for logger, handler in _log_files():
        if (logger, handler) not in before:
            logger.removeHandler(handler)
            handler.close()
