"""The troubleshooting page has a row for every finding code in the package, and for no other."""

import ast
import re

from tests.support import ROOT

CODE = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def strings_in(node):
    values = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {each for each in values if isinstance(each, str) and CODE.fullmatch(each)}


def codes_in(source):
    """The first argument of each call that makes a finding, and the constants called CODE or CODES."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and len(node.args) > 1:
            if re.search(r"\b(Finding|warn|note)\b", ast.unparse(node.func)):
                yield from (
                    strings_in(node.args[0]) if isinstance(node.args[0], ast.Constant | ast.IfExp) else ()
                )
        elif isinstance(node, ast.Assign) and re.fullmatch(r"\w*CODES?", ast.unparse(node.targets[0])):
            yield from strings_in(node.value)


def package_codes():
    return {code for path in (ROOT / "amp_nb").rglob("*.py") for code in codes_in(path.read_text("utf-8"))}


def test_the_page_lists_exactly_the_codes_of_the_package():
    page = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    assert set(re.findall(r"^\| `([a-z0-9-]+)` \|", page, re.MULTILINE)) == package_codes()
