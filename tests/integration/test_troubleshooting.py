"""The troubleshooting page has a row for every finding code in the package, and for no other."""

import ast
import re

from tests.support import ROOT

CODE = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


def strings_in(node):
    values = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {each for each in values if isinstance(each, str) and CODE.fullmatch(each)}


def makes_a_finding(node):
    return re.search(r"\b(Finding|warn|note)\b", ast.unparse(node))


def codes_in(source):
    """The first argument of each call that makes a finding, and the constants called CODE or CODES."""
    nodes = list(ast.walk(ast.parse(source)))
    assigned = [(ast.unparse(node.targets[0]), node.value) for node in nodes if isinstance(node, ast.Assign)]
    # As in `say = findings.warn if is_serious else findings.note`.
    aliases = {name for name, value in assigned if isinstance(value, ast.IfExp) and makes_a_finding(value)}
    for name, value in assigned:
        if re.fullmatch(r"\w*CODES?", name):
            yield from strings_in(value)
    for call in (node for node in nodes if isinstance(node, ast.Call) and len(node.args) > 1):
        is_literal = isinstance(call.args[0], ast.Constant | ast.IfExp)
        if is_literal and (makes_a_finding(call.func) or ast.unparse(call.func) in aliases):
            yield from strings_in(call.args[0])


def package_codes():
    return {code for path in (ROOT / "amp_nb").rglob("*.py") for code in codes_in(path.read_text("utf-8"))}


def test_the_page_lists_exactly_the_codes_of_the_package():
    page = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    assert sorted(re.findall(r"^\| `([a-z0-9-]+)` \|", page, re.MULTILINE)) == sorted(package_codes())
