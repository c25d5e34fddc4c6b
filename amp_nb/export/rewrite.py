"""Applies the edits, keeping the cell's comments and layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import libcst as cst

from amp_nb.export.edits import Edits
from amp_nb.export.parsed_cell import BLOCKS

Opener = Callable[[list[cst.CSTNode]], str]  # the autocast call for a block of these statements


@dataclass
class _Line:
    node: Any
    inside: bool = False
    source: cst.CSTNode | None = None
    either: bool = False


def rewrite(edits: Edits, autocast: Opener, keep_borrowed: bool) -> str:
    cell = edits.cell
    rewriter = _Rewriter(edits, autocast, keep_borrowed)
    return cell.unmask(cell.module.visit(rewriter).code)


class _Rewriter(cst.CSTTransformer):
    def __init__(self, edits: Edits, autocast: Opener, keep_borrowed: bool) -> None:
        self.edits, self.cell = edits, edits.cell
        self.autocast, self.keep_borrowed = autocast, keep_borrowed
        self.lifted: dict[cst.CSTNode, list[_Line]] = {}  # by the statement that they come before

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for change in self.edits.changes.get(original_node, ()):
            updated_node = change(updated_node)
        if original_node in self.edits.hoisted:
            name, inside = self.edits.hoisted[original_node]
            if isinstance(
                updated_node, cst.BinaryOperation | cst.UnaryOperation
            ) and "\n" not in self.cell.code(updated_node):
                updated_node = updated_node.with_changes(lpar=[], rpar=[])
            elif "\n" in self.cell.code(updated_node) and not updated_node.lpar:
                updated_node = updated_node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
            line = cst.SimpleStatementLine([cst.Assign([cst.AssignTarget(cst.Name(name))], updated_node)])
            self.lifted.setdefault(self.cell.statement(original_node), []).append(
                _Line(line, inside, original_node)
            )
            return cst.Name(name)
        return self._block(original_node, updated_node) if isinstance(original_node, BLOCKS) else updated_node

    def _block(self, original: Any, updated: Any) -> cst.CSTNode:
        if isinstance(original, cst.SimpleStatementSuite):
            if not any(map(self._is_touched, original.body)):
                return updated
            line = cst.SimpleStatementLine(updated.body, trailing_whitespace=updated.trailing_whitespace)
            return cst.IndentedBlock(self._grouped(self._lines(original, line)))
        pairs = list(zip(original.body, updated.body, strict=True))
        if isinstance(original, cst.Module):
            return self._module(pairs, updated)
        body = self._grouped([line for old, new in pairs for line in self._lines(old, new)])
        return updated.with_changes(body=body or [cst.parse_statement("pass")])

    def _module(self, pairs: list[tuple[Any, Any]], module: cst.Module) -> cst.Module:
        edits, cell = self.edits, self.cell
        split = cell.after_imports()
        heading = self._grouped([line for old, new in pairs[:split] for line in self._lines(old, new)])
        present = {cell.code(each).strip() for old, _ in pairs[:split] for each in old.body}
        aliases = [
            alias
            for old, _ in pairs[:split]
            for each in old.body
            if isinstance(each, cst.Import)
            for alias in each.names
        ]
        present |= {f"import {cell.code(alias).strip(', ')}" for alias in aliases}
        wanted = sorted(
            set(edits.imports) - present, key=lambda line: ("torch" in line, line[0] == "f", line)
        )
        heading += map(cst.parse_statement, wanted)
        borrowed = [
            new
            for old, new in pairs[split:]
            if old in cell.borrowed and (self.keep_borrowed or cell.code(old) != cell.code(new))
        ]
        if borrowed and not self.keep_borrowed:
            listed = ", ".join(each.name.value for each in borrowed)
            edits.notes.append(
                f"The export defines {listed} again, from an earlier cell, with mixed precision."
            )
        borrowed = [each for each in borrowed if cell.code(each).strip() not in wanted]
        own = self._grouped(
            [line for old, new in pairs[split:] if old not in cell.borrowed for line in self._lines(old, new)]
        )
        header = list(module.header)
        if own and not split:  # a comment on the first line is about the first statement
            own[0], header = own[0].with_changes(leading_lines=[*header, *own[0].leading_lines]), []
        setup = [
            list(cst.parse_module(text).body) for text in (*edits.setup, *edits.helpers, *edits.after_helpers)
        ]
        ending = [list(cst.parse_module(text).body) for text in edits.ending]
        lines = [each for each in borrowed if isinstance(each, cst.SimpleStatementLine)]
        imports = [each for each in lines if isinstance(each.body[0], cst.Import | cst.ImportFrom)]
        constants = [each for each in lines if each not in imports]
        heading += imports
        added: list[list[Any]] = [*setup, constants, *([each] for each in borrowed if each not in lines)]
        added = [paragraph for paragraph in added if paragraph]
        body = heading
        for paragraph in filter(None, [*added, own, *ending]):
            first = paragraph[0]
            is_spaced = first.leading_lines and first.leading_lines[0].comment is None
            if body and not is_spaced and (paragraph is not own or added or not split):
                first = first.with_changes(leading_lines=[cst.EmptyLine(), *first.leading_lines])
            body += [first, *paragraph[1:]]
        return module.with_changes(header=header, body=body, has_trailing_newline=True)

    def _is_touched(self, statement: cst.CSTNode) -> bool:
        edits = self.edits
        marks = (edits.inside, edits.removed, edits.guards, self.lifted)
        return any(statement in each for each in marks) or bool(
            edits.before.get(statement) or edits.after.get(statement)
        )

    def _lines(self, original: Any, updated: Any) -> list[_Line]:
        """One line of the cell as the lines that replace it, with its comments."""
        if isinstance(updated, cst.SimpleStatementLine):
            if not any(map(self._is_touched, original.body)):
                return [_Line(updated, either=all(each in self.edits.either for each in original.body))]
            parts = [
                cst.SimpleStatementLine([new.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)])
                for new in updated.body
            ]
            # The last semicolon stays, since it hides a notebook's last value.
            parts[-1] = updated.with_changes(body=updated.body[-1:], leading_lines=[])
            pairs = list(zip(original.body, parts, strict=True))
        else:
            pairs = [(original, updated.with_changes(leading_lines=[]))]
        lines = [line for old, new in pairs for line in self._around(old, new)]
        if lines:
            lines[0].node = lines[0].node.with_changes(leading_lines=updated.leading_lines)
        return lines

    def _around(self, statement: cst.CSTNode, new: Any) -> list[_Line]:
        edits = self.edits
        if statement in edits.guards:
            new = cst.If(cst.parse_expression(edits.guards[statement]), cst.IndentedBlock([new]))
        itself = _Line(new, statement in edits.inside, statement, statement in edits.either)
        return [
            *(_Line(cst.parse_statement(text)) for text in edits.before.get(statement, ())),
            *self.lifted.get(statement, ()),
            *([] if statement in edits.removed else [itself]),
            *(_Line(cst.parse_statement(text)) for text in edits.after.get(statement, ())),
        ]

    def _grouped(self, lines: list[_Line]) -> list[Any]:
        body: list[Any] = []
        start = 0
        while start < len(lines):
            end = self._end_of_block(lines, start)
            if not lines[start].inside:
                body.append(lines[start].node)
            else:
                first, *rest = (line.node for line in lines[start:end])
                block = cst.IndentedBlock([first.with_changes(leading_lines=[]), *rest])
                item = cst.WithItem(
                    cst.parse_expression(
                        self.autocast([line.source for line in lines[start:end] if line.source])
                    )
                )
                body.append(cst.With([item], block, leading_lines=first.leading_lines))
            start = end
        return body

    def _end_of_block(self, lines: list[_Line], start: int) -> int:
        """A block takes in the assignments between its statements, and those that finish the loss."""
        end = start + 1
        if not lines[start].inside:
            return end
        for index in range(start + 1, len(lines)):
            if lines[index].inside:
                end = index + 1
            elif not lines[index].either:
                return (
                    index
                    if ".backward(" in self.cell.code(lines[index].node).strip().split("\n")[-1]
                    else end
                )
        return end
