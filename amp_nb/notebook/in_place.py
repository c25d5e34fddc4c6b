"""A run that starts on a cell's first line and ends when IPython has finished the cell."""

import linecache
from collections.abc import Callable
from typing import Any

from amp_nb.session.runner import Runner, plan_for
from amp_nb.spec.request import Request
from amp_nb.state.cells import describe_cell


class InPlaceRun:
    def __init__(self, shell: Any, request: Request, filename: str, debug: bool) -> None:
        cell = describe_cell(lambda: shell.user_ns, "".join(linecache.getlines(filename)), filename)
        self._shell = shell
        self._runner = Runner(plan_for(request, cell), cell, debug=debug)
        self._nested_cells = 0
        self._callbacks: dict[str, Callable[[], None]] = {}

    def start(self) -> None:
        self._callbacks = {"pre_execute": self._cell_starts, "post_execute": self._cell_ends}
        for event, callback in self._callbacks.items():
            self._shell.events.register(event, callback)
        try:
            self._runner.start()
        except BaseException:
            self._unregister()
            raise

    def end(self, error: BaseException | None = None) -> None:
        if self._callbacks:
            self._runner.session.stop()
            self._unregister()
            self._runner.finish(error)

    def _unregister(self) -> None:
        while self._callbacks:
            self._shell.events.unregister(*self._callbacks.popitem())

    def _cell_starts(self) -> None:
        self._nested_cells += 1  # as with %run on a notebook

    def _cell_ends(self) -> None:
        if self._nested_cells:
            self._nested_cells -= 1
        else:
            self.end(self._error())

    def _error(self) -> BaseException | None:
        result = self._shell.last_execution_result
        if result is not None and result.info is not None and "%%amp" in result.info.raw_cell:
            return result.error_in_exec
        return None
