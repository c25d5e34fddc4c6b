"""`%amp` and `%%amp`. Whatever needs torch is imported on first use."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.utils.text import DollarFormatter

from amp_nb.notebook import first_line
from amp_nb.session.history import STATE
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import Command, parse, without_comment

if TYPE_CHECKING:
    from amp_nb.notebook.in_place import InPlaceRun


@contextmanager
def usage_errors() -> Iterator[None]:
    """IPython shows a UsageError as one line, with no traceback."""
    __tracebackhide__ = True
    try:
        yield
    except AmpError as error:
        raise UsageError(str(error)) from None


@magics_class
class AmpMagics(Magics):
    shell: Any
    _in_place: "InPlaceRun | None" = None

    @no_var_expand
    @needs_local_scope
    @cell_magic("amp")  # type: ignore[arg-type]
    def amp_cell(self, line: str, cell: str, local_ns: Mapping[str, Any] | None = None) -> Any:
        """Run a plain fp32 training cell in mixed precision.

        %%amp [PRECISION] [options]         run the cell; with no PRECISION, use the kernel's default
        %%amp compare [PRECISION ...]       time and check each precision, from the same state
        %%amp tune                          find the fastest settings that keep the results
        %%amp debug [PRECISION]             run with per-layer numeric checks
        %%amp export [PRECISION] [-o FILE]  write the cell as plain PyTorch AMP; --force overwrites

        PRECISION: auto, fp32, bf16, fp16, 16, bf16-true, fp16-true, fp16-master or fp64

        --device cpu|cuda|mps|xla    override detection
        --scope cell|model           autocast the whole body, or only inside modules
        --outputs fp32|raw           what an outermost module call returns
        --loss-scale dynamic|off|N   fp16 only; N is a fixed power of two
        --keep-fp32 PATTERN          modules, by name, glob or class, that run in fp32; may repeat
        --env NAME=VALUE             an environment flag for this cell; may repeat
        --tf32, --channels-last, --fused, --cudnn-benchmark, --compile
                                     speed settings, undone when the cell ends
        --emulate                    16-bit rounding on fp32 kernels, to preview other hardware
        --steps N, --budget 30s, --metric EXPR
                                     for compare and tune
        --nproc N, --strategy ddp|fsdp|deepspeed
                                     several processes
        --quiet                      no live view and no summary; warnings still show

        --no-SWITCH turns off a switch that the kernel's default has on. See also %amp?
        """
        __tracebackhide__ = True
        with usage_errors():
            command = parse(self._expanded(line, local_ns))
            if not first_line.has_code(cell.splitlines()):
                raise AmpError(
                    "This cell has no code under %%amp. Add it, or set the default with %amp PRECISION."
                )
            from amp_nb.notebook.commands import run_cell

            return run_cell(self.shell, command, cell)

    @no_var_expand
    @needs_local_scope
    @line_magic("amp")  # type: ignore[arg-type]
    def amp_line(self, line: str, local_ns: Mapping[str, Any] | None = None) -> None:
        """Show the panel, set the kernel's default, or look at the last run.

        %amp                        show the panel
        %amp PRECISION [options]    set the default for %%amp; %amp auto resets it
        %amp info                   runtime, versions, flags, what auto picks and why
        %amp dtypes                 the dtype of each module in the last run
        %amp ops                    each op of one step, and what autocast did to it
        %amp hlo                    the step's graph on XLA
        %amp why                    what went wrong in the last run, and the cure

        %%amp? lists the precisions and options.
        """
        with usage_errors():
            command = parse(self._expanded(line, local_ns), cell=False)
            from amp_nb.notebook.commands import run_line

            run_line(self.shell, command)

    def rewrite_first_line(self, lines: list[str]) -> list[str]:
        return first_line.rewrite(lines, self.shell.user_ns)

    def begin(self, line: str) -> None:
        """What the first line of a `%%amp` cell becomes."""
        from amp_nb.notebook.in_place import InPlaceRun

        with usage_errors():
            command: Command = parse(self._expanded(line))
            if not first_line.runs_in_place(command):
                raise AmpError(
                    "A verb or --nproc cannot come from an expression. Write it out on the %%amp line."
                )
            filename = sys._getframe(1).f_code.co_filename
            self._in_place = InPlaceRun(
                self.shell, command.request(STATE.default), filename, command.verb == "debug"
            )
            self._in_place.start()

    def end(self) -> None:
        if self._in_place is not None:
            self._in_place.end()

    def _expanded(self, line: str, local_ns: Mapping[str, Any] | None = None) -> str:
        line = without_comment(line)
        try:
            return DollarFormatter().vformat(line, [], {**self.shell.user_ns, **(local_ns or {})})
        except Exception:  # as in IPython, the line then stands as typed
            return line
