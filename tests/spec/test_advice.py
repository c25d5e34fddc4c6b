import ast
import re

import pytest

from amp_nb.spec import advice
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import make_plan
from amp_nb.spec.request import SPELLINGS, Request
from tests.support import ROOT
from tests.support.runtimes import RUNTIMES

# For range, for speed, and all of bf16, fp16-master and fp8 that may be named.
EXPECTED = {
    "avx2": ("fp32", None, "fp32"),
    "avx512": ("fp32", None, "fp32"),
    "amx": ("bf16", "bf16", "bf16 or fp16-master"),
    "graviton": ("bf16", "bf16", "bf16"),
    "p100": ("fp32", None, "fp32"),
    "gtx1660": ("fp32", None, "fp32"),
    "t4": ("fp32", "fp16", "fp16-master"),
    "a100": ("bf16", "bf16", "bf16 or fp16-master"),
    "l4": ("bf16", "bf16", "bf16, fp16-master or fp8"),
    "macos13": ("fp32", "fp16", "fp16-master"),
    "macos14": ("bf16", "bf16", "bf16 or fp16-master"),
    "tpu": ("bf16", "bf16", "bf16"),
}
# A verb of advice, and in the same clause a precision that some device emulates or lacks.
ADVISES = re.compile(
    r"(?:\b(?:use|try|write|export|choose|pick|prefer|switch to|ask for|run (?:it|the cell) (?:in|with|under))"
    r"|%amp)\s(?:[^.;:]*?\b(?:or|and)\s|[\w-]+,\s)?(?P<precision>bf16|fp16|fp8)\b",
    re.IGNORECASE,
)


@pytest.mark.parametrize("name", RUNTIMES)
def test_advice_by_device(name):
    runtime = RUNTIMES[name]
    offered = advice.choices(runtime, "bf16", "fp16-master", "fp8")
    assert (advice.wider_range(runtime), advice.native_16_bits(runtime), offered) == EXPECTED[name]


@pytest.mark.parametrize("runtime", RUNTIMES.values(), ids=RUNTIMES)
def test_a_plans_messages_advise_only_what_is_native(runtime):
    for precision in SPELLINGS:
        try:
            messages = [finding.message for finding in make_plan(Request(precision), runtime).findings]
            named = [found["precision"] for message in messages for found in ADVISES.finditer(message)]
        except AmpError as error:
            named = re.search(r"Choose from auto, (.*?)\.", str(error))[1].split(", ")
        assert all(advice.may_name(runtime, each) for each in named), precision


def fixed_advice(source):
    """The strings that advise a precision by name, unless they are chosen by a test of what is native."""
    tree, exempt = ast.parse(source), set()
    for node in ast.walk(tree):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or (isinstance(node, ast.If | ast.IfExp) and "may_name(" in ast.unparse(node.test)):
            exempt.update(ast.walk(node))
    strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in exempt)
    return [(node.lineno, found[0]) for node in strings if (found := ADVISES.search(str(node.value)))]


@pytest.mark.parametrize(
    ("source", "is_fixed"),
    [
        ("x = f'{name} overflows. Normalise it, or use bf16.'", True),
        ("x = 'Use --loss-scale dynamic or bf16'", True),
        ("x = 'Use fp32, bf16 or fp16.'", True),
        ("x = f'This is beyond fp16. Use {wider_range(runtime)}.'", False),
        ("x = 'Use bf16' if may_name(runtime, 'bf16') else ''", False),
    ],
)
def test_fixed_advice_is_recognised(source, is_fixed):
    assert bool(fixed_advice(source)) == is_fixed


def test_no_message_has_a_fixed_precision_in_its_advice():
    found = [
        f"{path.relative_to(ROOT)}:{line}: {words}"
        for path in (ROOT / "amp_nb").rglob("*.py")
        for line, words in fixed_advice(path.read_text(encoding="utf-8"))
    ]
    assert not found, "Build these from amp_nb.spec.advice:\n" + "\n".join(found)
