"""Holds back Stop (SIGINT) while something is being put back, and raises it afterwards.

Python raises KeyboardInterrupt between any two calls, so `finally` alone does not make a clean-up safe.
Signals reach only the main thread: on any other, everything here just runs the code.
"""

import _signal  # `signal` wraps it, at ten times the cost for each call
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from threading import get_ident, main_thread
from types import FrameType, GeneratorType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Handler = Callable[[int, FrameType | None], object]


class _State:
    __slots__ = ("depth", "guards", "main_thread", "stops", "waiting")

    def __init__(self) -> None:
        self.depth = 0  # how many clean-ups are running, one inside another
        self.waiting: Handler | None = None  # the handler that a Stop was kept from
        self.guards: set[StopGuard] = set()
        self.stops = 0
        self.main_thread = main_thread().ident


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_state, "main_thread", get_ident()))


class _StopHandler:
    """Passes Stop on to the handler before it, except during a clean-up."""

    def __init__(self, before: Handler) -> None:
        self.before = before

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if _state.depth or _is_about_to_hold(frame):
            _state.waiting = self.before
            return
        if _is_unwinding_a_stop():
            return
        _state.waiting = None
        _state.stops += 1
        try:
            self.before(number, frame)
        except BaseException:
            _finish_with_block(frame)
            raise


def _is_about_to_hold(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code is _WRAPPER and "holding" not in frame.f_locals:
            return True
        frame = frame.f_back
    return False


def _is_machinery(frame: FrameType) -> bool:
    """Code whose clean-ups are short and have to finish. The user's own keep Python's usual behaviour."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("amp_nb", "torch", "contextlib")


def _is_unwinding_a_stop() -> bool:
    """Whether an earlier Stop is passing through a `finally` or a `with`, which a second would cut short."""
    _, error, traceback = sys.exc_info()
    return (
        isinstance(error, KeyboardInterrupt) and traceback is not None and _is_machinery(traceback.tb_frame)
    )


def _put_handler() -> None:
    current = _signal.getsignal(_signal.SIGINT)
    if type(current) is not _StopHandler and callable(current):  # otherwise Stop is ignored or fatal
        _signal.signal(_signal.SIGINT, _StopHandler(current))


def _take_handler() -> None:
    current = _signal.getsignal(_signal.SIGINT)
    if type(current) is _StopHandler:  # one that the cell has installed meanwhile stays
        _signal.signal(_signal.SIGINT, current.before)


def _release() -> None:
    """The outermost clean-up has ended: raise the Stop that waited for it, if there is one."""
    __tracebackhide__ = True
    try:
        if not _state.guards:
            _take_handler()
    finally:
        _state.depth, waiting, _state.waiting = 0, _state.waiting, None
    if waiting:
        _state.stops += 1
        waiting(_signal.SIGINT, sys._getframe(1))


def uninterruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a clean-up: it runs to its end, and a Stop that came meanwhile is raised when it returns."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        __tracebackhide__ = True
        if _state.depth or get_ident() != _state.main_thread:
            holding = False
            return function(*args, **kwargs)
        _put_handler()
        _state.depth = 1
        holding = True  # noqa: F841  # `_is_about_to_hold` looks for it
        try:
            return function(*args, **kwargs)
        finally:
            _release()

    return wrapper


_WRAPPER = uninterruptible(print).__code__


@uninterruptible
def _finish_with_block(frame: FrameType | None) -> None:
    """A Stop inside contextlib leaves a `@contextmanager` suspended, to undo its work at some later time."""
    if frame is not None and frame.f_globals is vars(contextlib):
        generator: Any = getattr(frame.f_locals.get("self"), "gen", None)
        suspended = isinstance(generator, GeneratorType) and not generator.gi_running
        if suspended and generator.gi_frame and _is_machinery(generator.gi_frame):
            generator.close()


class StopGuard:
    """While one is installed, an `uninterruptible` function is safe from its very first instruction."""

    def __init__(self) -> None:
        self._stops_before = 0

    @uninterruptible
    def install(self) -> None:
        self._stops_before = _state.stops
        if get_ident() == _state.main_thread:
            _state.guards.add(self)

    @uninterruptible
    def remove(self) -> None:
        _state.guards.discard(self)

    @property
    def saw_stop(self) -> bool:
        """Whether Stop has been raised since `install`."""
        return _state.stops != self._stops_before


@contextlib.contextmanager
def stop_held_back() -> Iterator[None]:
    """`uninterruptible` for a block. Stop can still come just before it, so in `finally` use the decorator."""
    __tracebackhide__ = True
    if _state.depth or get_ident() != _state.main_thread:
        yield
        return
    try:
        _put_handler()
        _state.depth = 1
        yield
    finally:
        _release()


class CleanUpStack(contextlib.ExitStack):
    """An ExitStack whose block can be stopped, and whose callbacks all run however often Stop is pressed."""

    def __enter__(self) -> "CleanUpStack":
        guard = StopGuard()
        self.callback(guard.remove)
        try:
            guard.install()
        except BaseException:
            guard.remove()
            raise
        return self

    @uninterruptible
    def enter_context(self, manager: contextlib.AbstractContextManager[Any]) -> Any:
        return super().enter_context(manager)

    @uninterruptible
    def __exit__(self, *details: Any) -> bool:
        return bool(super().__exit__(*details))
