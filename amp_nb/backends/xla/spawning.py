"""Refuses a cell that starts TPU processes of its own, which torch_xla forbids once a run has started XLA.

Only the usual spellings are looked for. Any other gets the same cure below torch_xla's own error.
"""

import ast
import re
from collections.abc import Iterator

from amp_nb.spec.errors import AmpError

CURE = (
    "Run it without %%amp, before anything else in the kernel uses the TPU, and write "
    "`with amp_nb.amp():` inside the function that each process runs."
)
_LAUNCHER = re.compile(r"(torch_)?xla\.launch|xmp\.spawn|(accelerate\.)?notebook_launcher")
_ONE_PROCESS = {"nprocs=1", "debug_single_process=True"}


def refuse_own_processes(source: str, devices: int) -> None:
    # A `with` block's source is its line number and then its whole file, launcher included.
    if source.partition("\n")[0].isdecimal():
        return
    try:
        calls = list(_calls_in(ast.parse(source)))
    except (SyntaxError, ValueError):
        return
    for call in calls:
        name = ast.unparse(call.func)
        if _LAUNCHER.fullmatch(name) and _ONE_PROCESS.isdisjoint(map(ast.unparse, call.keywords)):
            spread = f" Or call a plain loop under %%amp --nproc {devices}, which needs no processes."
            raise AmpError(
                f"This code starts its own XLA processes with {name}, which fails once amp_nb has started XLA "
                f"in this one. {CURE}{spread if devices > 1 else ''}"
            )


def _calls_in(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call):
        yield node
    if not isinstance(node, ast.FunctionDef):  # defining a function does not run it
        for child in ast.iter_child_nodes(node):
            yield from _calls_in(child)
