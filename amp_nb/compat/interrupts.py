"""Holds back Stop (SIGINT) while something is being put back, and raises it afterwards.

Python raises KeyboardInterrupt between any two calls, so `finally` alone does not make a clean-up safe.

    @uninterruptible    a function that runs to its end. It puts `_Handler` in front of SIGINT's handler meanwhile.
    StopGuard           keeps `_Handler` there in between, so that Stop cannot slip in as such a function starts.
    CleanUpStack        an ExitStack made safe with both.

Signals reach only the main thread. On any other, everything here just runs the code.
"""

import _signal  # `signal` wraps it, at ten times the cost for each call
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident, main_thread
from types import FrameType, GeneratorType
from typing import Any, ParamSpec, TypeVar

from amp_nb.compat.stack import frames, module_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Handler = Callable[[int, FrameType | None], object]


@dataclass(slots=True)
class _State:
    main_thread: int | None = field(default_factory=lambda: main_thread().ident)
    is_cleaning_up: bool = False
    held_back: Handler | None = None  # the handler that is owed a Stop when the clean-up ends
    guards: set["StopGuard"] = field(default_factory=set)
    stops_raised: int = 0


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_state, "main_thread", get_ident()))


def uninterruptible(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a clean-up: it runs to its end, and a Stop that came meanwhile is raised when it returns."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _state.is_cleaning_up or get_ident() != _state.main_thread:
            return function(*args, **kwargs)
        _put_handler()
        has_begun = _state.is_cleaning_up = True  # noqa: F841  # `_is_starting_a_clean_up` looks for it
        try:
            return function(*args, **kwargs)
        finally:
            _end_clean_up()

    return wrapper


_WRAPPER = uninterruptible(print).__code__


def _put_handler() -> None:
    current = _signal.getsignal(_signal.SIGINT)
    if type(current) is not _Handler and callable(current):  # otherwise Stop is ignored or fatal
        _signal.signal(_signal.SIGINT, _Handler(current))


def _end_clean_up() -> None:
    try:
        current = _signal.getsignal(_signal.SIGINT)
        if type(current) is _Handler and not _state.guards:  # one that the cell has installed meanwhile stays
            _signal.signal(_signal.SIGINT, current.before)
    finally:
        _state.is_cleaning_up, owed, _state.held_back = False, _state.held_back, None
    if owed is not None:
        _state.stops_raised += 1
        owed(_signal.SIGINT, sys._getframe(1))


class _Handler:
    """Decides what becomes of a Stop: it waits, it is dropped, or it goes to the handler that was there before."""

    def __init__(self, before: Handler) -> None:
        self.before = before

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _state.is_cleaning_up or _is_starting_a_clean_up(frame):
            _state.held_back = self.before
        elif not _is_unwinding_a_stop():
            _state.held_back = None
            _state.stops_raised += 1
            try:
                self.before(number, frame)
            except BaseException:
                _close_abandoned_block(frame)
                raise


def _is_starting_a_clean_up(frame: FrameType | None) -> bool:
    """Whether an uninterruptible function has been called, and has not yet had the time to say so."""
    return frame is not None and any(
        x.f_code is _WRAPPER and "has_begun" not in x.f_locals for x in frames(frame)
    )


def _is_unwinding_a_stop() -> bool:
    """Whether an earlier Stop is passing through a `finally` or a `with`, which a second would cut short."""
    _, error, traceback = sys.exc_info()
    return isinstance(error, KeyboardInterrupt) and traceback is not None and _must_finish(traceback.tb_frame)


def _must_finish(frame: FrameType) -> bool:
    """These packages' clean-ups are short. The user's own keep Python's usual behaviour."""
    return module_of(frame).partition(".")[0] in ("amp_nb", "torch", "contextlib")


@uninterruptible
def _close_abandoned_block(frame: FrameType | None) -> None:
    """A Stop inside contextlib leaves a `@contextmanager` suspended, to undo its work at some later time."""
    if frame is not None and frame.f_globals is vars(contextlib):
        generator: Any = getattr(frame.f_locals.get("self"), "gen", None)
        is_suspended = isinstance(generator, GeneratorType) and not generator.gi_running
        if is_suspended and generator.gi_frame and _must_finish(generator.gi_frame):
            generator.close()


class StopGuard:
    """While one is installed, an `uninterruptible` function is safe from its very first instruction."""

    def __init__(self) -> None:
        self._stops_before = 0

    @uninterruptible
    def install(self) -> None:
        self._stops_before = _state.stops_raised
        if get_ident() == _state.main_thread:
            _state.guards.add(self)

    @uninterruptible
    def remove(self) -> None:
        _state.guards.discard(self)

    @property
    def saw_stop(self) -> bool:
        """Whether Stop has been raised since `install`."""
        return _state.stops_raised != self._stops_before

    def repeat_stop(self) -> None:
        """Python drops a Stop that arrives in a destructor, and many training loops catch it themselves."""
        if self.saw_stop:
            raise KeyboardInterrupt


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
