"""`%amp` and `%%amp`. Whatever needs torch is imported on first use."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.utils.text import DollarFormatter

from amp_nb.notebook import first_line
from amp_nb.notebook.cells import Cells, hide_in_tracebacks
from amp_nb.session.history import STATE
from amp_nb.spec.environment import is_secret
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import OPTIONS_HELP, Command, parse, without_comment

Method = TypeVar("Method")


@contextmanager
def usage_errors() -> Iterator[None]:
    """IPython shows a UsageError as one line, with no traceback."""
    __tracebackhide__ = True
    try:
        yield
    except AmpError as error:
        raise UsageError(str(error)) from None


def _with_options_listed(method: Method) -> Method:
    method.__doc__ = inspect.cleandoc(method.__doc__ or "").replace("{options}", OPTIONS_HELP)
    return method


@magics_class
class AmpMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.cells = Cells(shell)

    @no_var_expand
    @needs_local_scope
    @cell_magic("amp")  # type: ignore[arg-type]
    @_with_options_listed
    def amp_cell(self, line: str, cell: str, local_ns: Mapping[str, Any] | None = None) -> Any:
        """Run a plain fp32 training cell in mixed precision.

        %%amp [PRECISION] [options]         run the cell; with no PRECISION, use the kernel's default
        %%amp compare [PRECISION ...]       time and check each precision, from the same state
        %%amp tune                          find the fastest settings that keep the results
        %%amp debug [PRECISION]             run with per-layer numeric checks
        %%amp export [PRECISION] [-o FILE]  write the cell as plain PyTorch AMP; --force overwrites

        {options}
        --steps N, --budget 30s, --metric EXPR, --force
                                     for compare and tune
        --memory 12GB                for tune: the settings must fit in this much memory
        --nproc N, --strategy ddp|fsdp|deepspeed
                                     several processes

        --no-SWITCH turns off a switch that the kernel's default has on. See also %amp?
        """
        __tracebackhide__ = True
        with usage_errors():
            command = self._parsed(line, local_ns)
            if not first_line.has_code(cell.splitlines()):
                raise AmpError(
                    "This cell has no code under %%amp. Add it, or set the default with %amp PRECISION."
                )
            from amp_nb.notebook.commands import run_cell

            self.cells.leave_to_magic()
            return run_cell(self.shell, command, cell)

    @no_var_expand
    @needs_local_scope
    @line_magic("amp")  # type: ignore[arg-type]
    def amp_line(self, line: str, local_ns: Mapping[str, Any] | None = None) -> None:
        """Show the panel, set the kernel's default, or look at the last run.

        %amp                        show the panel
        %amp PRECISION [options]    set the default for %%amp; %amp auto resets it
        %amp on [PRECISION] [options]
                                    every cell that runs a model runs as under %%amp
        %amp off                    ends that, and makes fp32 the default
        %amp info                   runtime, versions, flags, what auto picks and why
        %amp dtypes                 the dtype of each module in the last run
        %amp ops                    each op of one step, and what autocast did to it
        %amp hlo                    the step's graph on XLA
        %amp time                   where a step's time went in the last run
        %amp memory                 what took the memory in the last run
        %amp history                the latest runs, side by side
        %amp why                    what went wrong in the last run, and the cure

        %%amp? lists the precisions and options.
        """
        with usage_errors():
            command = self._parsed(line, local_ns, cell=False)
            from amp_nb.notebook.commands import run_line

            run_line(self.shell, command)
            if command.every_cell is not None:
                self.cells.follow_switch()

    def rewrite_first_line(self, lines: list[str]) -> list[str]:
        return first_line.rewrite(lines, self.shell.user_ns)

    def begin(self, line: str) -> None:
        """What the first line of a `%%amp` cell becomes."""
        __tracebackhide__ = True
        with usage_errors():
            command = self._parsed(line)
            if not first_line.runs_in_place(command):
                raise AmpError(
                    "A verb or --nproc cannot come from an expression. Write it out on the %%amp line."
                )
            caller = sys._getframe(1)
            first_line.show_as_typed(caller.f_code.co_filename, caller.f_lineno)
            self.cells.begin(command.request(STATE.default), debug=command.verb == "debug")

    def _parsed(self, line: str, local_ns: Mapping[str, Any] | None = None, cell: bool = True) -> Command:
        command = parse(self._expanded(line, local_ns), cell=cell)
        if any(is_secret(name) for name, _ in command.options.get("env", ())):
            hide_in_tracebacks(line)
        return command

    def _expanded(self, line: str, local_ns: Mapping[str, Any] | None) -> str:
        line = without_comment(line)
        try:
            return DollarFormatter().vformat(line, [], {**self.shell.user_ns, **(local_ns or {})})
        except Exception:  # as in IPython, the line then stands as typed
            return line
