"""Tidies the traceback that IPython shows and keeps.

amp_nb's frames lie between all of the user's, and are taken out. After running out of memory the other frames are
emptied too, since through them IPython would keep every activation until the next error.
"""

import ast
import gc
import sys
from contextlib import ExitStack, suppress
from types import FrameType, TracebackType

from torch import Tensor

from amp_nb.backends.host import ipython_shell
from amp_nb.compat.autograd import holds_activations
from amp_nb.compat.out_of_memory import out_of_memory_behind
from amp_nb.compat.stack import clear_frame, drop_own_frames, with_causes
from amp_nb.core.context import Context, Part
from amp_nb.monitors.memory.advice import Failure
from amp_nb.state.containers import tensors_in

MAX_NAMED = 4
_SHOW = "showtraceback"


def release_memory(run: Context, error: BaseException) -> None:
    """Frees the tensors in an out-of-memory error's traceback, which can still be shown."""
    run.shared(Failure).read(out_of_memory_behind(error) or error)  # while the frames still hold the batch
    drop_own_frames(error)
    for each in with_causes(error):
        _empty_frames(each.__traceback__)
    gc.collect()
    with suppress(RuntimeError):  # a device that has failed for good says so in the cell's own error
        run.backend.release_cached_memory()


class Tracebacks(Part):
    def install(self, stack: ExitStack) -> None:
        shell = ipython_shell()
        if shell is None:
            return
        show, was_own = shell.showtraceback, _SHOW in vars(shell)

        def tidy_and_show(*args: object, **kwargs: object) -> object:
            # IPython shows the error before the run ends, and on a CPU that needs room too.
            self._tidy(sys.exc_info()[1])
            return show(*args, **kwargs)

        def put_back() -> None:
            if vars(shell).get(_SHOW) is tidy_and_show:
                setattr(shell, _SHOW, show) if was_own else delattr(shell, _SHOW)

        stack.callback(put_back)
        shell.showtraceback = tidy_and_show

    def _tidy(self, error: BaseException | None) -> bool:
        """Returns whether it has released memory. A traceback that is to be debugged stays whole."""
        shell = ipython_shell()
        if error is None or self.run.debug or getattr(shell, "call_pdb", False):
            return False
        if ran_out := out_of_memory_behind(error) is not None:
            release_memory(self.run, error)
        elif shell is not None:
            drop_own_frames(error)
        return ran_out

    def conclude(self, error: BaseException | None) -> None:
        if not self._tidy(error):
            return
        message = "The traceback no longer holds tensors, so there is no need to restart."
        if names := self._variables_with_graphs():
            message += f" Your own variables still hold activations: del {', '.join(names[:MAX_NAMED])}."
        self.run.findings.note(
            "memory-released", f"{message} To keep the traceback's tensors for %debug, run %pdb on first."
        )

    def _variables_with_graphs(self) -> list[str]:
        return [
            name
            for name, value in list(self.run.cell.variables().items())
            if issubclass(type(value), Tensor | dict | list | tuple) and not name.startswith("_")
            if any(map(holds_activations, tensors_in(value)))
        ]


def _empty_frames(entry: TracebackType | None) -> None:
    """Clearing a frame is not enough: it keeps its function, whose closure may hold a module's inputs."""
    previous = None
    while entry is not None:
        frame, following = entry.tb_frame, entry.tb_next
        if not clear_frame(frame) or previous is None:
            previous = entry
        else:
            stand_in = _frame_like(frame, entry.tb_lineno)
            previous.tb_next = TracebackType(following, stand_in, stand_in.f_lasti, entry.tb_lineno)
            previous = previous.tb_next
        entry = following


def _frame_like(frame: FrameType, line: int | None) -> FrameType:
    """A frame with the same file, function name and line. It is a generator's, so that it has no caller."""
    code, tree = frame.f_code, ast.parse("lambda: (yield)", mode="eval")
    for node in ast.walk(tree.body):  # with no columns, so that a traceback underlines nothing
        row = code.co_firstlineno if node is tree.body else line or code.co_firstlineno
        vars(node).update(lineno=row, end_lineno=row, col_offset=-1, end_col_offset=-1)
    function = eval(compile(tree, code.co_filename, "eval"), {})
    names = {name: getattr(code, name) for name in ("co_name", "co_qualname") if hasattr(code, name)}
    function.__code__ = function.__code__.replace(**names)
    # It stays suspended: as it closed, its frame would link to this one, and so to the frame that it replaces.
    generator = function.__globals__["generator"] = function()
    next(generator)
    return generator.gi_frame
