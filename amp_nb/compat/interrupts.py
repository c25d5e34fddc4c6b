"""Holds back Stop (SIGINT) while something is being put back, and raises it afterwards.

Python raises KeyboardInterrupt between any two calls, so `finally` alone does not make a clean-up safe.
Signals reach only the main thread: on any other, everything here just runs the code.
"""

import _signal  # `signal` wraps it, at ten times the cost for each call
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident, main_thread
from types import FrameType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Handler = Callable[[int, FrameType | None], object]


class _Held:
    depth = 0  # how many clean-ups are running, one inside another
    waiting: Handler | None = None  # the handler that a Stop was kept from


class StopGuard:
    """A SIGINT handler that passes Stop on to the one before it, except during a clean-up.

    While one is installed, an `uninterruptible` function is safe from its very first instruction.
    """

    def __init__(self) -> None:
        self._before: Handler = _signal.default_int_handler

    def install(self) -> None:
        if get_ident() == main_thread().ident:
            current = _signal.getsignal(_signal.SIGINT)
            if callable(current) and type(current) is not StopGuard:  # else ignored, fatal, or guarded
                self._before = current
                _signal.signal(_signal.SIGINT, self)

    def remove(self) -> None:
        """A handler that the cell has installed meanwhile stays."""
        if _signal.getsignal(_signal.SIGINT) is self and get_ident() == main_thread().ident:
            _signal.signal(_signal.SIGINT, self._before)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if _Held.depth or _is_about_to_hold(frame):
            _Held.waiting = self._before
        else:
            _Held.waiting = None
            self._before(number, frame)


def _is_about_to_hold(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code is _WRAPPER and "holding" not in frame.f_locals:
            return True
        frame = frame.f_back
    return False


def _raise_waiting_stop() -> None:
    __tracebackhide__ = True
    if not _Held.depth and (handler := _Held.waiting):
        _Held.waiting = None
        handler(_signal.SIGINT, sys._getframe(1))


def uninterruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a clean-up: it runs to its end, and a Stop that came meanwhile is raised when it returns."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        __tracebackhide__ = True
        if get_ident() != main_thread().ident:
            return function(*args, **kwargs)
        guard = None
        if type(_signal.getsignal(_signal.SIGINT)) is not StopGuard:
            guard = StopGuard()
            guard.install()
        _Held.depth += 1
        holding = True  # noqa: F841  # `_is_about_to_hold` looks for it
        try:
            return function(*args, **kwargs)
        finally:
            try:
                if guard is not None:
                    guard.remove()
            finally:
                _Held.depth -= 1
            if _Held.waiting:
                _raise_waiting_stop()

    return wrapper


_WRAPPER = uninterruptible(print).__code__


@contextmanager
def stop_held_back() -> Iterator[None]:
    """`uninterruptible` for a block. Stop can still come just before it, so in `finally` use the decorator."""
    if get_ident() != main_thread().ident:
        yield
        return
    guard, depth = StopGuard(), _Held.depth
    try:
        guard.install()
        _Held.depth = depth + 1
        yield
    finally:
        try:
            guard.remove()
        finally:
            _Held.depth = depth
        _raise_waiting_stop()


class CleanUpStack(ExitStack):
    """An ExitStack whose block can be stopped, and whose callbacks all run however often Stop is pressed."""

    def __enter__(self) -> "CleanUpStack":
        guard = StopGuard()
        self.callback(guard.remove)  # the first in, and so the last to run
        try:
            guard.install()
        except BaseException:
            guard.remove()
            raise
        return self

    @uninterruptible
    def __exit__(self, *details: Any) -> bool:
        return bool(super().__exit__(*details))
