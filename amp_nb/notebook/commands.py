"""What each parsed command does."""

from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from amp_nb import backends, views
from amp_nb.notebook.body import Body
from amp_nb.notebook.defaults import change_default
from amp_nb.notebook.shell_commands import ShellCommands
from amp_nb.session.history import STATE
from amp_nb.session.output import Output
from amp_nb.session.runner import Runner, plan_for
from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import Command
from amp_nb.spec.plan import make_plan
from amp_nb.spec.report import Comparison
from amp_nb.views.compared import of_each_run
from amp_nb.views.hlo import hlo
from amp_nb.views.memory import memory
from amp_nb.views.time import time
from amp_nb.views.why import why

_VIEWS = {"dtypes": views.dtypes, "ops": views.ops, "hlo": hlo, "why": why, "time": time, "memory": memory}


def run_cell(shell: InteractiveShell, command: Command, text: str) -> Any:
    __tracebackhide__ = True
    request = command.request(STATE.default)
    if command.verb == "export":
        from amp_nb.notebook.export import export_cell

        plan = make_plan(request, backends.assume(request.device))
        return export_cell(shell, text, plan, command.output, command.force, command.options)
    if command.verb is not None and request.nproc > 1:
        raise AmpError(f"%%amp {command.verb} runs in this process. Leave out --nproc, or write --nproc 1.")
    body = Body(shell, text)
    if command.verb in ("compare", "tune"):
        from amp_nb.comparison import run_command

        return run_command(command, body.run, body.cell, shell.user_ns)
    plan = plan_for(request, body.cell)
    if request.nproc > 1 and plan.device != "xla":  # XLA drives all its devices from one process
        from amp_nb import distributed

        return distributed.run_cell(plan, body.cell, shell.user_ns)
    runner = Runner(plan, body.cell, debug=command.verb == "debug", extra_parts=[ShellCommands])
    runner.start()
    try:
        value = body.run()
    except BaseException as error:
        runner.finish(error)
        raise
    runner.finish()
    return value


def run_line(shell: InteractiveShell, command: Command) -> None:
    if command.verb == "info":
        runtime = backends.detect(STATE.default.device, shell.user_ns)
        flags = backends.backend_for(runtime).flags()
        Output().show(views.info(runtime, STATE.default, flags, STATE.every_cell))
    elif command.verb == "history":
        Output().show(STATE.settled().runs().view())
    elif command.verb is not None:
        Output().show(_view_of_last_run(command.verb))
    elif command.precisions or command.options or command.every_cell:
        print(change_default(command))
    else:
        from amp_nb.notebook.panel import panel

        display(panel())


def _view_of_last_run(verb: str) -> views.View:
    last = STATE.settled().last
    if last is None:
        raise AmpError(
            f"%amp {verb} shows the last run, and there has been none. Run a cell under %%amp first."
        )
    return of_each_run(_VIEWS[verb], last) if isinstance(last, Comparison) else _VIEWS[verb](last)
