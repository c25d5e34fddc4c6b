"""`python -m amp_nb` and `amp-nb`: runs an unedited script as `%%amp` runs a cell."""

import builtins
import json
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from amp_nb import __version__
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import OPTIONS_HELP, Command, is_valid_alone, parse_words, takes_a_value
from amp_nb.spec.report import Report
from amp_nb.spec.request import Request

if TYPE_CHECKING:
    from amp_nb.session.runner import Runner

# Python -P, which puts no folder of the user's on the path.
_SAFE_PATH = getattr(sys.flags, "safe_path", False)
USAGE = "usage: python -m amp_nb [debug] [PRECISION] [options] SCRIPT [ARGS]"
HELP = f"""\
{USAGE}

Run a plain fp32 training script in mixed precision, with no edits. Whatever follows
SCRIPT is the script's own. Progress and the summary go to stderr.

  python -m amp_nb bf16 train.py --epochs 3
  torchrun --nproc-per-node 2 -m amp_nb bf16 train.py

{OPTIONS_HELP}
--report FILE                write the report as JSON, also when the script fails
--help, --version"""


@dataclass(frozen=True)
class Invocation:
    command: Command
    argv: list[str]  # the script, and its own arguments
    report: Path | None


def read_arguments(words: Sequence[str]) -> Invocation:
    ours, argv = _split_at_script(list(words))
    report = _take_report(ours)
    command = parse_words(ours)
    if command.verb not in (None, "debug"):
        raise AmpError(f"{command.verb} needs a notebook. There, write %%amp {command.verb} above the loop.")
    if command.request(Request()).nproc > 1 or "strategy" in command.options:
        raise AmpError(
            "--nproc and --strategy belong to %%amp. For a script, write "
            "torchrun --nproc-per-node N -m amp_nb PRECISION SCRIPT."
        )
    if not argv:
        raise AmpError(f"No script is named.\n{USAGE}")
    return Invocation(command, argv, report)


def _split_at_script(words: list[str]) -> tuple[list[str], list[str]]:
    """The script is the first word that is no option, no option's value, no precision and no verb."""
    index = 0
    while index < len(words) and words[index] != "--":
        word = words[index]
        if word == "-m":
            raise AmpError("amp_nb runs a file, not a module. Give the path of the module's .py file.")
        if word.startswith("-"):
            index += word == "--report" or takes_a_value(word)
        elif word.endswith(".py") or (not is_valid_alone(word) and (os.sep in word or os.path.exists(word))):
            return words[:index], words[index:]
        index += 1
    return words[:index], words[index + 1 :]


def _take_report(words: list[str]) -> Path | None:
    """Remove `--report FILE` from the words. A bad path is refused now, rather than after the training."""
    index = next((i for i, word in enumerate(words) if word.partition("=")[0] == "--report"), None)
    if index is None:
        return None
    name = words.pop(index).partition("=")[2] or (words.pop(index) if index < len(words) else "")
    if not name or name.startswith("--") or name.endswith(".py"):
        raise AmpError("--report needs a file name, like report.json.")
    path = Path(name).absolute()  # the script may change the working directory
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise AmpError(f"Cannot write {name}. Give --report a file in a folder that exists and is writable.")
    return path


def _source_of(script: str) -> str:
    if script.endswith(".ipynb"):
        raise AmpError(f"{script} is a notebook. Add %load_ext amp_nb and %amp on to its first cell.")
    try:
        return decode_source(Path(script).read_bytes())
    except OSError as error:
        raise AmpError(f"Cannot read {script}: {error.strerror}. Give the path of a Python file.") from None
    except (SyntaxError, ValueError):
        raise AmpError(f"{script} is not Python source. Give the path of a Python file.") from None


def _become_script(module: ModuleType, argv: list[str]) -> None:
    """Set up what `python SCRIPT` would. runpy undoes it too early for atexit handlers and threads."""
    sys.modules["__main__"], sys.argv = module, argv
    if _SAFE_PATH:
        return
    folder = os.path.dirname(os.path.realpath(argv[0]))
    sys.path.insert(0, folder)
    # The script's own statistics.py must win over the one that amp_nb or torch has imported.
    for found in pkgutil.iter_modules([folder]):
        loaded = getattr(sys.modules.get(found.name), "__spec__", None)
        if loaded and loaded.has_location and Path(folder) not in Path(loaded.origin).resolve().parents[:2]:
            for name in [name for name in sys.modules if name.partition(".")[0] == found.name]:
                del sys.modules[name]


def _write(report: Report | None, path: Path | None) -> None:
    from amp_nb.precision.scaling.ranks import is_first_rank

    if path is not None and report is not None and is_first_rank():
        try:
            path.write_text(json.dumps(report.to_dict(), indent=1), encoding="utf-8")
        except OSError as failure:
            raise AmpError(f"Cannot write {path}: {failure.strerror}.") from None


def _report_on_sigterm(runner: "Runner", path: Path, process: int) -> None:
    """The process then dies as it would have. Nothing is put back, since that could wait for other ranks."""

    def terminate(number: int, frame: object) -> None:
        if signal.getsignal(number) is not terminate:  # the script's handler calls it, as Lightning's does
            return
        signal.signal(number, signal.SIG_DFL)
        try:
            if os.getpid() == process and runner.report is None:
                _write(replace(runner.session.frame(), status="interrupted"), path)
        finally:
            signal.raise_signal(number)

    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminate)


def _run(invocation: Invocation) -> int:
    command, source = invocation.command, _source_of(invocation.argv[0])
    request, process = command.request(Request()), os.getpid()
    os.environ.update(request.env)  # before torch is imported, which reads some flags only then
    if not _SAFE_PATH:
        del sys.path[0]  # the working directory, whose files must not stand in for what amp_nb imports

    from amp_nb.session.history import STATE
    from amp_nb.session.runner import Runner, plan_for
    from amp_nb.state.cells import describe_cell

    module, path = ModuleType("__main__"), os.path.abspath(invocation.argv[0])
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    cell = describe_cell(lambda: vars(module), source, path)
    runner = Runner(plan_for(request, cell), cell, debug=command.verb == "debug", for_script=True)
    STATE.set_default(request)
    runner.start()
    runner.session.guard.remove()  # asyncio.run handles Ctrl-C only if it finds Python's own handler
    if invocation.report is not None:
        _report_on_sigterm(runner, invocation.report, process)
    _become_script(module, invocation.argv)
    failure: BaseException | None = None
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        # As Python would print it, without this frame. The summary's hint then stands below it.
        failure = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        sys.excepthook(type(error), error, error.__traceback__)
    except BaseException as error:
        failure = None if isinstance(error, SystemExit) and not error.code else error
        raise
    finally:
        if os.getpid() == process:  # otherwise a child that the script forked is leaving
            try:
                runner.finish(failure)
            finally:
                _write(runner.report, invocation.report)
    return 0 if failure is None else 1


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: the script's own, or 2 for a request that cannot be honoured."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        ours = _split_at_script(words)[0]
        if {"-h", "--help", "--version"} & set(ours):
            print(f"amp_nb {__version__}" if "--version" in ours else HELP)
            return 0
        return _run(read_arguments(words))
    except AmpError as error:
        print(f"amp_nb: {str(error).replace('%%amp? lists', '--help lists')}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
