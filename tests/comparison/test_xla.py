"""compare on real torch_xla, on XLA:CPU."""

import pytest

from tests.support import Kernel

pytestmark = pytest.mark.xla

SET_UP = """
%load_ext amp_nb
%amp --device xla
import amp_nb, time, torch
device = amp_nb.device()
model, x = torch.nn.Linear(4, 4).to(device), torch.randn(8, 4).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
CELL = """%%amp compare bf16 --steps 8 --budget 10m
for step in range(99):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""
# As on a TPU, compiling takes longer than the whole budget: on this clock, an hour each time.
CLOCK = """
import functools
from amp_nb.backends.xla import torch_xla_api
from amp_nb.comparison import budget, trials
trials.Budget = functools.partial(budget.Budget, clock=lambda: time.perf_counter() + 3600 * torch_xla_api.compiles())
"""


def test_compiling_does_not_use_up_the_budget():
    with Kernel() as kernel:
        kernel.ok(SET_UP + CLOCK)
        kernel.ok(CELL)
        runs = kernel.report()["runs"]
    assert [(run["precision"], run["steps"], run["agrees"]) for run in runs] == [
        ("fp32", 8, True),
        ("bf16", 8, True),
    ]
    assert 0 < runs[1]["details"]["outputs"]["distance"] < 0.02
