"""A cell's text with its syntax tree. Edits are made to the text, so comments and layout stay."""

import ast
import re
from collections.abc import Iterator
from itertools import accumulate
from types import CodeType
from typing import Any, NoReturn, TypeVar

from amp_nb.spec.errors import AmpError

Node = TypeVar("Node", bound=ast.AST)
_IPYTHON_LINE = re.compile(r"(\s*)(?:[\w, ]+=\s*)?[%!].*")


class Source:
    def __init__(self, text: str, first_line: int, precision: str) -> None:
        self.text = text.replace("\r\n", "\n").removesuffix("\n") + "\n"
        self.lines = self.text.split("\n")
        self.ipython_lines: list[int] = []  # the numbers of those with a %magic or a !command
        self._first_line, self._precision = first_line, precision
        self.tree = self._parse()
        self.parent = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        # The tree counts columns in bytes.
        self._starts = [0, *accumulate(len(line.encode()) + 1 for line in self.lines)]
        self._edits: list[tuple[int, int, str]] = []

    def _parse(self) -> ast.Module:
        """IPython's lines are read as `pass`. Only Python's parser can tell one from a modulo."""
        lines = list(self.lines)
        while True:
            try:
                tree = ast.parse("\n".join(lines))
                self.code: CodeType = compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                return tree
            except (SyntaxError, ValueError) as error:
                number = min(getattr(error, "lineno", None) or 1, len(lines))
                if not (match := _IPYTHON_LINE.fullmatch(lines[number - 1])):
                    reason = getattr(error, "msg", error)
                    raise AmpError(
                        f"{self.place(number)} is not valid Python: {reason}. Correct it."
                    ) from None
                lines[number - 1] = f"{match[1]}pass"
                self.ipython_lines.append(number)

    def all(self, kind: type[Node], within: ast.AST | None = None) -> list[Node]:
        """In the order of the text."""
        found: list[Any] = [node for node in ast.walk(within or self.tree) if isinstance(node, kind)]
        return sorted(found, key=lambda node: (node.lineno, node.col_offset))

    def calls_of(self, *names: str, within: ast.AST | None = None) -> list[ast.Call]:
        return [call for call in self.all(ast.Call, within) if last_name(call.func) in names]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            yield (node := self.parent[node])

    def enclosing(self, node: ast.AST, *kinds: type) -> Any:
        return next((each for each in self.ancestors(node) if isinstance(each, kinds)), None)

    def indent_of(self, statement: ast.stmt) -> str:
        return self.lines[statement.lineno - 1].encode()[: statement.col_offset].decode()

    def stands_alone(self, statement: Any) -> bool:
        """Whether it shares no line with another statement."""
        rest = self.lines[statement.end_lineno - 1].encode()[statement.end_col_offset :].strip()
        return not self.indent_of(statement).strip() and rest[:1] in (b"", b"#")

    def surround(self, node: Any, before: str, after: str) -> None:
        """A later call goes around an earlier one."""
        start, end = self._span(node)
        self._edits = [(start, start, before), *self._edits, (end, end, after)]

    def replace(self, node: ast.AST, text: str) -> None:
        self._edits.append((*self._span(node), text))

    def cut_method_call(self, call: Any) -> None:
        """Leave `a` of `a.b()`."""
        self._edits.append((self._span(call.func)[1] - len(f".{call.func.attr}"), self._span(call)[1], ""))

    def insert_at_line(self, number: int, text: str) -> None:
        """It goes after what was inserted at this line before, and ahead of any other edit there."""
        self._edits.append((self._starts[number - 1], self._starts[number - 1] - 1, text))

    def _span(self, node: Any) -> tuple[int, int]:
        start, end = self._starts[node.lineno - 1], self._starts[node.end_lineno - 1]
        return start + node.col_offset, end + node.end_col_offset

    def edited(self) -> str:
        original, pieces, done = self.text.encode(), [], 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[:2]):
            pieces += [original[done:start], text.encode()]
            done = max(start, end)
        return b"".join([*pieces, original[done:]]).decode()

    def place(self, number: int) -> str:
        shown = number + self._first_line - 1
        return f"Line {shown}" if shown > 0 else "A line of an earlier cell"

    def refuse(self, number: int, reason: str, cure: str) -> NoReturn:
        text = self.lines[number - 1].strip()
        quoted = text if len(text) <= 70 else text[:67] + "..."
        raise AmpError(
            f"{self.place(number)} cannot be exported faithfully: `{quoted}` {reason}. "
            f'{cure}, or keep the code as it is inside `with amp_nb.amp("{self._precision}"):`.'
        )


def last_name(node: ast.AST) -> str:
    """`b` for the expressions `b` and `a.b`; otherwise empty."""
    return getattr(node, "attr", None) or getattr(node, "id", "")


def receiver(call: ast.Call) -> str:
    """`a` for the call `a.b()`; otherwise empty."""
    return ast.unparse(call.func.value) if isinstance(call.func, ast.Attribute) else ""


def names_in(node: ast.AST, use: type = ast.expr_context) -> set[str]:
    """With ast.Load or ast.Store as `use`, only those that are read or assigned."""
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}
