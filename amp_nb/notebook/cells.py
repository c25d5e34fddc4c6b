"""Runs that last as long as a cell: those of `%%amp` on a first line, and those of `%amp on`.

IPython's events do not say which cell they are about. They also come from `%run notebook.ipynb`, from widget
messages and from other threads, and Stop can cancel one. So the call stack decides whether a cell is over.
"""

import linecache
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from amp_nb.compat.interrupts import uninterruptible
from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.request import Request

if TYPE_CHECKING:
    from amp_nb.session.runner import Runner
    from amp_nb.session.standby import Standby


@dataclass(eq=False)
class _RunningCell:
    frame: FrameType  # IPython's, which lasts as long as the cell
    result: ExecutionResult
    thread: int
    is_automatic: bool  # `%amp on` covers it, and it has no run until it calls a model
    runner: "Runner | None" = None

    @property
    def is_off_the_stack(self) -> bool:
        return threading.get_ident() == self.thread and self.frame not in _cell_frames()

    def filename(self) -> str:
        """As in tracebacks."""
        return str(self.frame.f_locals["cell_name"])


def _cell_frames() -> list[FrameType]:
    stack = traceback.walk_stack(sys._getframe())
    return [frame for frame, _ in stack if frame.f_code is InteractiveShell.run_cell_async.__code__]


def _current_cell(is_automatic: bool) -> _RunningCell | None:
    """Under `%run notebook.ipynb`, `%%amp` covers its own cell, and `%amp on` the one that holds the `%run`."""
    frames = _cell_frames()
    if not frames:
        return None
    frame = frames[-1 if is_automatic else 0]
    return _RunningCell(frame, frame.f_locals["result"], threading.get_ident(), is_automatic)


def hide_in_tracebacks(arguments: str) -> None:
    """Take a magic's arguments out of the source that IPython keeps of the running cells."""
    for frame in _cell_frames():
        lines = linecache.getlines(frame.f_locals["cell_name"])
        lines[:] = [line.replace(repr(arguments), "'...'") for line in lines]


def _has_open_runs() -> bool:
    return bool(getattr(sys.modules.get("amp_nb.session.session"), "ACTIVE", ()))


class Cells:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._open: list[_RunningCell] = []  # innermost last
        self._standby: Standby | None = None
        self._may_have_leaked = False  # a cell began with no run open, and was not seen to end with none
        self._callbacks: dict[str, Callable[..., None]] = {
            "pre_run_cell": self._before_cell,
            "post_execute": self._after_any_code,
            "post_run_cell": self._after_cell,
        }

    def listen(self) -> None:
        for event, callback in self._callbacks.items():
            self._shell.events.register(event, callback)

    def close(self) -> None:
        for event, callback in self._callbacks.items():
            self._shell.events.unregister(event, callback)
        if STATE.every_cell:
            STATE.set_default(STATE.default, every_cell=False)
            print("%amp on has ended, so cells run as written. After a reload, run %amp on again.")
        while self._open:
            self._end(self._open[-1])
        self._leave_standby()

    def begin(self, request: Request, debug: bool) -> None:
        """Run the rest of the current cell under this request."""
        __tracebackhide__ = True
        self.leave_to_magic()
        cell = _current_cell(is_automatic=False)
        if cell is None:
            raise AmpError("%%amp needs IPython to run the cell. Here, write `with amp_nb.amp(...):`.")
        self._open.append(cell)
        self._start(cell, request, debug)

    def leave_to_magic(self) -> None:
        """`%%amp` on a cell wins over `%amp on`."""
        self._end_finished_cells()
        self._leave_standby()

    def follow_switch(self) -> None:
        """`%amp on` and `%amp off` take effect on the next line."""
        if STATE.every_cell:
            self._stand_by()
            return
        if self._open and self._open[-1].is_automatic:
            self._end(self._open[-1])
        self._leave_standby()

    def _start(self, cell: _RunningCell, request: Request, debug: bool = False) -> None:
        from amp_nb.notebook.shell_commands import ShellCommands
        from amp_nb.session.runner import Runner, plan_for
        from amp_nb.state.cells import describe_cell

        __tracebackhide__ = True
        shell, filename = self._shell, cell.filename()
        code = describe_cell(lambda: shell.user_ns, "".join(linecache.getlines(filename)), filename)
        cell.runner = Runner(
            plan_for(request, code),
            code,
            debug=debug,
            extra_parts=[ShellCommands],
            is_automatic=cell.is_automatic,
        )
        cell.runner.start()

    def _stand_by(self) -> None:
        from amp_nb.session.standby import Standby

        if not self._open and (new := _current_cell(is_automatic=True)):
            self._open.append(new)
        if len(self._open) != 1 or not (cell := self._open[0]).is_automatic or cell.runner is not None:
            return
        self._standby = self._standby or Standby()
        self._standby.wait(lambda: self._start(cell, replace(STATE.default, nproc=1, strategy="ddp")))

    def _leave_standby(self) -> None:
        if self._standby is not None:
            self._standby.leave()

    def _before_cell(self, info: object) -> None:
        self._end_finished_cells()
        if len(_cell_frames()) == 1 and threading.current_thread() is threading.main_thread():
            self._close_leaked_runs()
        if STATE.every_cell:
            self._stand_by()
        elif not self._open:  # the panel has switched it off
            self._leave_standby()

    @uninterruptible
    def _after_any_code(self) -> None:
        # A cell that awaits is off the stack too, while a widget's message is handled.
        if self._open and self._shell.last_execution_result is self._open[-1].result:
            self._end_finished_cells()
            if self._open and STATE.every_cell:  # that was a cell inside another
                self._stand_by()

    def _after_cell(self, result: object) -> None:
        self._end_finished_cells()
        self._may_have_leaked &= bool(_cell_frames()) or _has_open_runs()

    def _close_leaked_runs(self) -> None:
        """Such as that of a `with` block whose exit never ran."""
        if self._may_have_leaked and not self._open and _has_open_runs():
            from amp_nb.session.output import Output
            from amp_nb.session.session import close_open_runs

            if close_open_runs():
                Output().warn(
                    "An earlier cell left a run open, and it has been closed. To cover many cells, use %amp on."
                )
        self._may_have_leaked = not _has_open_runs()

    def _end_finished_cells(self) -> None:
        while self._open and self._open[-1].is_off_the_stack:
            self._end(self._open[-1])

    @uninterruptible
    def _end(self, cell: _RunningCell) -> None:
        self._open.remove(cell)
        try:
            if cell.runner is not None:
                cell.runner.finish(cell.result.error_in_exec)
        except Exception as error:
            self._fail(cell.result, error)
        finally:
            if cell.is_automatic and self._standby is not None:
                self._standby.cell_ended()

    def _fail(self, result: ExecutionResult, error: Exception) -> None:
        """IPython only prints what a callback raises, and Run All would go on."""
        failure = UsageError(str(error)) if isinstance(error, AmpError) else error
        self._shell.showtraceback((type(failure), failure, failure.__traceback__))
        result.error_in_exec = result.error_in_exec or failure
        self._shell.last_execution_succeeded = False
