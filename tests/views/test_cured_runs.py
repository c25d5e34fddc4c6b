"""Whenever and however a run was cured, its views agree about it."""

import re

import pytest

from amp_nb import views
from amp_nb.views.debug import debug
from amp_nb.views.summary_card import dashboard
from amp_nb.views.why import why
from tests.support.cells import run_cell

MODEL = """
    torch.manual_seed(0)
    model = nn.Sequential()
    for name, layer in {"embed": nn.Linear(4, 8), "squash": nn.Tanh(), "head": nn.Linear(8, 4)}.items():
        model.add_module(name, layer)
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.01)
    batches = [torch.randn(8, 4) * (1e6 if step >= first_large else 1) for step in range(1, 7)]
"""
LOOPS = {
    "training": """
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
""",
    "evaluation": """
    with torch.no_grad():
        outputs = [model(x) for x in batches]
""",
}
CONTRADICTIONS = re.compile(r"needs no|use fp32|cause not found|overflows fp16", re.IGNORECASE)


@pytest.mark.parametrize("verb", ["", "debug"])
@pytest.mark.parametrize("first_large", [1, 4])
@pytest.mark.parametrize("loop", LOOPS)
def test_no_view_contradicts_a_cure(loop, first_large, verb):
    report = run_cell(f"{verb} fp16", MODEL, LOOPS[loop], first_large=first_large).report
    assert [(each.module, each.step) for each in report.cures] == [("embed", first_large)]
    shown = {
        view: view(report).text for view in (views.summary, dashboard, why, debug, views.dtypes, views.ops)
    }
    assert {view: found for view, text in shown.items() if (found := CONTRADICTIONS.findall(text))} == {}
    change = f"in fp32 from step {first_large}"
    assert all(f"embed {change}" in shown[view] for view in (views.summary, dashboard, why))
    row = next(each for each in shown[views.dtypes].splitlines() if each.split()[0] == "embed")
    assert change in row and "float16" not in row
    if verb:
        lines = shown[debug].splitlines()
        assert lines[1] == f"Least headroom: embed Linear was cured, as {report.cures[0].reason}."
        first_row = lines[next(i for i, each in enumerate(lines) if each.startswith("Activations")) + 2]
        assert first_row.split()[0] == "embed" and "cured" in first_row
