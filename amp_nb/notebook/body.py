"""Runs a cell's body from inside a magic: under `run_cell_magic`, another magic, or many times over."""

import ast
import asyncio
import inspect
import io
import tokenize
from collections.abc import Coroutine
from types import CodeType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from amp_nb.spec.errors import AmpError
from amp_nb.state.cells import Cell, describe_cell


class Body:
    def __init__(self, shell: InteractiveShell, text: str) -> None:
        self._shell = shell
        source = shell.transform_cell(text)
        # IPython drops leading blank lines, and tracebacks should count them and the magic's line.
        blank_lines = len(text[: len(text) - len(text.lstrip())].split("\n")) - 1
        numbered = "# %%amp\n" + "\n" * blank_lines + source
        filename = shell.compile.cache(numbered, shell.execution_count)
        self.cell: Cell = describe_cell(lambda: shell.user_ns, numbered, filename)
        statements = shell.transform_ast(shell.compile.ast_parse(numbered, filename=filename)).body
        last = statements.pop() if statements and isinstance(statements[-1], ast.Expr) else None
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            self._statements = shell.compile(ast.Module(statements, []), filename, "exec")
            self._last = last and shell.compile(ast.Expression(last.value), filename, "eval")
        self._shows_last = not _ends_with_semicolon(source)
        codes = filter(None, [self._statements, self._last])
        if any(code.co_flags & inspect.CO_COROUTINE for code in codes) and _loop_is_running():
            raise AmpError(
                "Top-level await works under a plain %%amp, but not with compare, tune or another cell magic. "
                "Move the awaiting lines to a cell of their own."
            )

    def run(self) -> Any:
        """Run it in the user's namespace, and return what the cell would show."""
        __tracebackhide__ = True
        self._evaluate(self._statements)
        value = self._evaluate(self._last) if self._last else None
        return value if self._shows_last else None

    def _evaluate(self, code: CodeType) -> Any:
        __tracebackhide__ = True
        result = eval(code, self._shell.user_global_ns, self._shell.user_ns)
        if code.co_flags & inspect.CO_COROUTINE and isinstance(result, Coroutine):
            return self._shell.loop_runner(result)
        return result


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _ends_with_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    words = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return words[-1:] == [";"]
