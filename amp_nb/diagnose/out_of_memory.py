"""Frees what a cell held when it ran out of memory, so that the next cell has the room.

IPython keeps the last traceback. Through its frames it would keep every activation until the next error.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType, TracebackType

from torch import Tensor

from amp_nb.backends.host import ipython_shell
from amp_nb.compat.out_of_memory import out_of_memory_behind
from amp_nb.core.context import Part
from amp_nb.state.containers import tensors_in

MAX_NAMED = 4
_HIDDEN = "__tracebackhide__"


class OutOfMemory(Part):
    def conclude(self, error: BaseException | None) -> None:
        run = self.run
        if error is None or out_of_memory_behind(error) is None:
            return
        if run.debug or getattr(ipython_shell(), "call_pdb", False):
            return
        for each in _chain(error):
            _empty_frames(each.__traceback__)
        gc.collect()
        with suppress(RuntimeError):  # a device that has failed for good says so in the cell's own error
            run.backend.release_cached_memory()
        message = "The traceback no longer holds tensors, so there is no need to restart."
        if names := self._variables_with_graphs():
            message += f" Your own variables still hold activations: del {', '.join(names[:MAX_NAMED])}."
        run.findings.note("memory-released", f"{message} To look at them in %debug, run %pdb on first.")

    def _variables_with_graphs(self) -> list[str]:
        return [
            name
            for name, value in list(self.run.cell.variables().items())
            if issubclass(type(value), Tensor | dict | list | tuple) and not name.startswith("_")
            if any(each.grad_fn is not None for each in tensors_in(value))
        ]


def _chain(error: BaseException) -> Iterator[BaseException]:
    errors = [error]
    for each in errors:
        yield each
        errors += [x for x in (each.__cause__, each.__context__) if x is not None and x not in errors]


def _empty_frames(entry: TracebackType | None) -> None:
    """Clearing a frame is not enough: it keeps its function, whose closure may hold a module's inputs."""
    previous = None
    while entry is not None:
        frame, following = entry.tb_frame, entry.tb_next
        is_hidden = _HIDDEN in frame.f_code.co_varnames
        try:
            frame.clear()
        except RuntimeError:  # it is still running
            previous = entry
        else:
            _ = frame.f_locals  # before Python 3.13 this is a copy, which only reading it brings up to date
            if previous is not None:
                stand_in = _frame_like(frame, entry.tb_lineno, is_hidden)
                entry = previous.tb_next = TracebackType(following, stand_in, -1, entry.tb_lineno)
            previous = entry
        entry = following


def _frame_like(frame: FrameType, line: int, is_hidden: bool) -> FrameType:
    """A finished frame with the same file, function name and line, and with no variables."""
    source = "\n" * max((line or 1) - 1, 0) + "found = here()"
    code = compile(source, frame.f_code.co_filename, "exec").replace(co_name=frame.f_code.co_name)
    variables = {_HIDDEN: is_hidden}
    exec(code, {"here": sys._getframe, "__name__": frame.f_globals.get("__name__")}, variables)
    return variables.pop("found")  # type: ignore[return-value]
