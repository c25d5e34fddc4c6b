"""A loop that fits in memory by hand also fits under amp_nb, with a real limit on the address space."""

import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")

SCRIPT = """
import gc, mmap, resource, torch, amp_nb
from torch import nn

def train(precision, rows, room=None):
    model = nn.Sequential(nn.Embedding(rows, 32), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gc.collect()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if room:
        used = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + room, limits[1]))
    with amp_nb.amp(precision, device="cpu", quiet=True) as run:
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(8)).square().mean().backward()
            optimizer.step()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    return run.report

for precision in ("fp32", "bf16", "fp16"):
    train(precision, 8)  # so that everything is imported
    report = train(precision, 2**20, room=152 << 20)  # the gradient takes 128 MiB
    print(report.steps, report.skipped_steps)
"""


def test_a_large_embedding_needs_room_for_one_gradient_only():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.stdout.splitlines() == ["3 0"] * 3, done.stderr
