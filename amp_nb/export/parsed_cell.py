"""A parsed cell: its tree, where each node stands, and the error that names a line."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from amp_nb.spec.errors import AmpError

Node = TypeVar("Node", bound=cst.CSTNode)
FUNCTIONS = (cst.FunctionDef, cst.Lambda)
LOOPS = (cst.For, cst.While)
BLOCKS = (cst.Module, cst.IndentedBlock, cst.SimpleStatementSuite)

_IPYTHON_LINE = re.compile(r"(\s*)((?:[\w, ]+=\s*)?[%!].*)")
_PLACEHOLDER = "_ipython_line_{}_"


class ParsedCell:
    def __init__(self, source: str, first_line: int, precision: str) -> None:
        self.precision = precision
        self.ipython_lines: dict[str, str] = {}  # by the name that stands in for each
        self.borrowed: dict[cst.BaseStatement, str] = {}  # definitions from earlier cells, and their names
        self._places: dict[cst.CSTNode, str] = {}
        self._children: dict[cst.CSTNode, Sequence[cst.CSTNode]] = {}
        self.module = self._parse(self._mask(source, first_line), "Line {}", first_line)
        self._index()

    def borrow(self, name: str, source: str) -> None:
        """Put a definition from an earlier cell before the cell's own code."""
        (statement,) = self._parse(source, f"Line {{}} of {name}, from an earlier cell,", 1).body
        body = list(self.module.body)
        body.insert(self.after_imports(), statement)
        self.borrowed[statement] = name
        self.module = self.module.with_changes(body=body)
        self._index()

    def sort_borrowed(self, names: list[str]) -> None:
        """Imports, constants, then definitions in the order of `names`, so that each finds what it needs."""

        def rank(statement: Any) -> tuple[bool, bool, int]:
            is_line = isinstance(statement, cst.SimpleStatementLine)
            is_import = is_line and self._is_heading(statement.body[0])
            return not is_import, not is_line, names.index(self.borrowed[statement])

        own = self.module.with_changes(body=[each for each in self.module.body if each not in self.borrowed])
        self.module = own
        split = self.after_imports()
        self.module = own.with_changes(
            body=[*own.body[:split], *sorted(self.borrowed, key=rank), *own.body[split:]]
        )
        self._index()

    def after_imports(self) -> int:
        """The index of the first top-level statement that is no import, docstring or IPython line."""
        for index, line in enumerate(self.module.body):
            if not isinstance(line, cst.SimpleStatementLine) or not all(map(self._is_heading, line.body)):
                return index
        return len(self.module.body)

    def _is_heading(self, statement: cst.BaseSmallStatement) -> bool:
        if isinstance(statement, cst.Expr):
            return isinstance(statement.value, cst.SimpleString) or self.code(statement) in self.ipython_lines
        return isinstance(statement, cst.Import | cst.ImportFrom)

    def _mask(self, source: str, first_line: int) -> str:
        """Swap each `%magic` and `!command` for a name. Only Python's parser can tell one from a modulo."""
        lines = source.replace("\r\n", "\n").split("\n")
        while True:
            try:
                ast.parse("\n".join(lines))
                return "\n".join(lines)
            except (SyntaxError, ValueError) as error:
                index = min(getattr(error, "lineno", None) or 1, len(lines)) - 1
                match = _IPYTHON_LINE.fullmatch(lines[index])
                if not match:
                    reason = getattr(error, "msg", error)
                    raise AmpError(
                        f"Line {index + first_line} is not valid Python: {reason}. Correct it."
                    ) from None
                name = _PLACEHOLDER.format(index)
                self.ipython_lines[name] = match[2]
                lines[index] = match[1] + name

    def unmask(self, code: str) -> str:
        for name, line in self.ipython_lines.items():
            code = code.replace(name, line)
        return code

    def _parse(self, source: str, place: str, first_line: int) -> cst.Module:
        try:
            module = cst.parse_module(source)
        except cst.ParserSyntaxError as error:
            where = place.format(error.raw_line + first_line - 1)
            raise AmpError(f"{where} has syntax that libcst cannot read. Upgrade libcst.") from None
        for node, span in MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider).items():
            self._places[node] = place.format(span.start.line + first_line - 1)
        return module

    def _index(self) -> None:
        self.nodes = list(self.walk(self.module))
        self.order = {node: index for index, node in enumerate(self.nodes)}
        self.parent = {child: node for node in self.nodes for child in self.children(node)}

    def children(self, node: cst.CSTNode) -> Sequence[cst.CSTNode]:
        if node not in self._children:
            self._children[node] = [
                child for child in node.children if not isinstance(child, cst.BaseParenthesizableWhitespace)
            ]
        return self._children[node]

    def walk(self, node: cst.CSTNode, skip: tuple[type, ...] = ()) -> Iterator[cst.CSTNode]:
        """`node` and what is under it in source order, leaving out subtrees of the types in `skip`."""
        pending = [node]
        while pending:
            yield (current := pending.pop())
            pending += [child for child in reversed(self.children(current)) if not isinstance(child, skip)]

    def all(self, kind: type[Node]) -> list[Node]:
        return [node for node in self.nodes if isinstance(node, kind)]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self.parent:
            yield (node := self.parent[node])

    def enclosing(self, node: cst.CSTNode, *kinds: type) -> Any:
        return next((each for each in self.ancestors(node) if isinstance(each, kinds)), None)

    def statement(self, node: cst.CSTNode) -> cst.CSTNode:
        """The nearest of the nodes that `statements` lists."""
        return next(
            each
            for each in (node, *self.ancestors(node))
            if isinstance(each, cst.BaseSmallStatement)
            or (isinstance(each, cst.BaseCompoundStatement) and isinstance(self.parent[each], BLOCKS))
        )

    def blocks(self, statement: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The bodies of a compound statement, with those of its `elif`, `else` and `except`."""
        for child in self.children(statement):
            if isinstance(child, BLOCKS):
                yield child
            elif not isinstance(child, cst.BaseExpression):
                yield from self.blocks(child)

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def place(self, node: cst.CSTNode) -> str:
        return self._places[node]

    def refuse(self, node: cst.CSTNode, reason: str, cure: str = "") -> NoReturn:
        lines = [line.strip() for line in self.unmask(self.code(node)).splitlines()]
        text = next((line for line in lines if line and not line.startswith("#")), "")
        quoted = text if len(text) <= 70 else text[:67] + "..."
        advice = f"{cure}, or keep" if cure else "Keep"
        raise AmpError(
            f"{self.place(node)} cannot be exported faithfully: `{quoted}` {reason}. "
            f'{advice} the code as it is inside `with amp_nb.amp("{self.precision}"):`.'
        )


def statements(block: Any) -> list[cst.CSTNode]:
    """A block's statements, with each side of a semicolon on its own."""
    return [
        each
        for line in block.body
        for each in (line.body if isinstance(line, cst.SimpleStatementLine) else [line])
    ]


def method_name(node: cst.CSTNode) -> str:
    """`name` for a call written `something.name(...)`; otherwise empty."""
    if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute):
        return node.func.attr.value
    return ""


def receiver(call: cst.CSTNode) -> cst.BaseExpression:
    return cst.ensure_type(cst.ensure_type(call, cst.Call).func, cst.Attribute).value


def argument(call: cst.Call, position: int, keyword: str) -> cst.BaseExpression | None:
    positional = [arg.value for arg in call.args if arg.keyword is None and not arg.star]
    named = [arg.value for arg in call.args if arg.keyword and arg.keyword.value == keyword]
    return next(iter(named or positional[position : position + 1]), None)
