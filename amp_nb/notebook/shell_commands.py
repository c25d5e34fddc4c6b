"""Says so when a cell trains with `!python train.py`, in a process that the run cannot reach."""

import ast
import re
from collections.abc import Iterator

from amp_nb.core.context import Context, Part

_PYTHON = r"python[\d.]*|\{sys\.executable\}"
_LAUNCH = re.compile(
    rf"(?<![\w-])(?P<launcher>(?P<python>{_PYTHON})|torchrun|accelerate launch)"
    r"(?P<flags>\s[^;&|\n]*?)(?P<script>[^\s;&|]+\.py\b[^;&|\n]*)"
)


def _commands(source: str) -> Iterator[str]:
    """The shell commands in a cell that IPython has translated to Python."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            texts = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
            is_script_cell = node.func.attr == "run_cell_magic" and texts[:1] in (["bash"], ["sh"], ["shell"])
            if node.func.attr in ("system", "getoutput") or is_script_cell:
                yield from texts[-1:]


def hint(source: str, arguments: str) -> str:
    """What to write in place of the cell's first command that starts a script; empty if it has none."""
    for command in _commands(source) if "get_ipython()" in source else ():
        found = _LAUNCH.search(command)
        if found and not re.search("amp[_-]nb", found["flags"]):
            script = found["script"].strip()
            launch = f"{found['launcher']}{found['flags']}-m amp_nb {arguments} {script}"
            alone = found["python"] and "-m" not in found["flags"].split()
            in_kernel = f", or keep %%amp and write %run {script}" if alone else ""
            return (
                f"{script.split()[0]} runs in a process of its own, which %%amp does not reach. "
                f"Write !{launch} without %%amp{in_kernel}."
            )
    return ""


class ShellCommands(Part):
    """The warning stands from the start, and goes if the cell then runs a model itself."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        message = hint(run.cell.source, run.plan.request.arguments())
        self._applies = bool(message)
        if message:
            run.findings.warn("shell-command", message)
            run.events.forward.listen(self._model_runs)

    def _model_runs(self, *_: object) -> None:
        self._applies = False
        self.run.findings.withdraw("shell-command")
        self.run.events.forward.discard(self._model_runs)

    def conclude(self, error: BaseException | None) -> None:
        if self._applies:
            self.run.findings.withdraw("nothing-cast")
