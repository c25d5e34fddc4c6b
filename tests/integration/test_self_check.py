"""The self-check notebook on the stand-in T4, with the device lagging. Each of its claims is a test."""

import json
import re

import pytest

from tests.support import ROOT, Kernel

pytestmark = [pytest.mark.t4, pytest.mark.slow]

NOTEBOOK = json.loads((ROOT / "notebooks/08_self_check.ipynb").read_text("utf-8"))
CELLS = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]
CLAIMS = re.findall(r'@claim\(\s*"([^"]+)"', "\n".join(CELLS))
# No other reason may keep a claim from being tried.
NOT_ON_THE_STAND_IN = {
    "real timing",
    "two GPUs",
    "bf16 on one device",
    "capability 8.9 and torchao",
    "XLA",
    "a TPU",
    "SHARD = True",
}


@pytest.fixture(scope="module")
def printed():
    with Kernel(env={"STANDIN_LAG": "300"}) as kernel:
        # The last cell only counts the verdicts, and raises if a claim failed.
        return "".join(kernel.ok(cell).stdout for cell in CELLS[:-1])


@pytest.mark.parametrize("claim", CLAIMS)
def test_it_holds(printed, claim):
    ((verdict, seen),) = re.findall(rf"(?m)^(\w+) +{re.escape(claim)}: (.*)", printed)
    if verdict == "skipped" and seen.removeprefix("needs ") in NOT_ON_THE_STAND_IN:
        pytest.skip(seen)
    assert verdict == "pass", seen
