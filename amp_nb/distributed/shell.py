"""A worker's stand-in for the kernel: magics, `display` and plots work, and rank 0's reach the notebook."""

import ast
import asyncio
import builtins
import inspect
import io
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

_BETWEEN = "__amp_nb_between_statements__"


class WorkerShell(InteractiveShell):
    def enable_gui(self, gui: Any = None) -> None:
        """matplotlib's inline backend asks for an event loop, and needs none."""


class _Relay(io.RawIOBase):
    def __init__(self, post: Callable[[str, Any], None], name: str, descriptor: int) -> None:
        self._post, self.name, self._descriptor = post, name, descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        self._post(self.name, bytes(data))
        return len(data)


def relay_prints(post: Callable[[str, Any], None]) -> None:
    """Send stdout and stderr along with the displays, so that all reach the notebook in the order of writing.

    Out of order, a print would land in the middle of a progress bar, and the notebook would show that bar twice.
    """
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        relay: Any = _Relay(post, name, descriptor)
        setattr(sys, name, io.TextIOWrapper(relay, "utf-8", "backslashreplace", write_through=True))


def start_shell(post: Callable[[str, Any], None], folder: str) -> InteractiveShell:
    class Publisher(DisplayPublisher):
        def publish(self, data: Any, metadata: Any = None, *args: Any, **options: Any) -> None:
            sys.stdout.flush()
            kept = {name: options[name] for name in ("transient", "update") if name in options}
            data = {kind: each for kind, each in data.items() if "widget" not in kind}  # it would be dead
            post("display", {"data": data, "metadata": metadata, **kept})

        def clear_output(self, wait: bool = False) -> None:
            sys.stdout.flush()
            post("clear", wait)

    config = Config({"HistoryManager": {"enabled": False}})
    return WorkerShell.instance(config=config, display_pub_class=Publisher, ipython_dir=folder)


def run_source(source: str, filename: str, namespace: dict[str, Any], between: Callable[[], None]) -> Any:
    """Returns what the cell would show. `between` runs after each outermost statement that calls anything."""
    statements = ast.parse(source, filename).body
    last = statements.pop() if statements and isinstance(statements[-1], ast.Expr) else None
    setattr(builtins, _BETWEEN, between)
    body = []
    for statement in statements:
        body.append(statement)
        if any(isinstance(node, ast.Call) for node in ast.walk(statement)):
            call = ast.Expr(ast.Call(ast.Name(_BETWEEN, ast.Load()), [], []))
            body.append(ast.fix_missing_locations(ast.copy_location(call, statement)))
    _evaluate(ast.Module(body, []), filename, "exec", namespace)
    if not isinstance(last, ast.Expr):
        return None
    value = _evaluate(ast.Expression(last.value), filename, "eval", namespace)
    rest = source.split("\n")[(last.end_lineno or 1) - 1].encode()[last.end_col_offset :]
    return None if rest.lstrip().startswith(b";") else value


def _evaluate(tree: Any, filename: str, mode: str, namespace: dict[str, Any]) -> Any:
    code = compile(tree, filename, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    result = eval(code, namespace)
    return asyncio.run(result) if code.co_flags & inspect.CO_COROUTINE else result
