"""Notices a Stop that was swallowed, so that it still ends the comparison.

Python drops a KeyboardInterrupt that arrives in a destructor, and many training loops catch it themselves.
"""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from amp_nb.compat.patches import Setting

_HOOK = Setting("sys.unraisablehook, under compare and tune", lambda: sys.unraisablehook)


class Stops:
    def __init__(self) -> None:
        self._pressed = False

    def install(self, stack: ExitStack) -> None:
        report_others = sys.unraisablehook

        def unraisable(details: "sys.UnraisableHookArgs") -> None:
            if issubclass(details.exc_type, KeyboardInterrupt):
                self._pressed = True
            else:
                report_others(details)

        stack.callback(setattr, sys, "unraisablehook", report_others)
        sys.unraisablehook = unraisable
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, self._noting(handler))

    def _noting(self, handler: Callable[[int, FrameType | None], object]) -> Callable[..., None]:
        def on_stop(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except KeyboardInterrupt:
                self._pressed = True
                raise

        return on_stop

    def raise_if_pressed(self) -> None:
        if self._pressed:
            raise KeyboardInterrupt
