"""tune on a loader that really waits, and on memory that really runs out."""

import multiprocessing
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader

import amp_nb
from amp_nb.comparison import search
from tests.support import Kernel, mlp, regression, train
from tests.support.memory import FAILING_ENV, LEAVE_ROOM


class SlowDisk(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.03)
        return torch.rand(4), torch.ones(1)


def test_workers_are_tried_and_stopped_and_other_augmentation_is_no_wrong_result(monkeypatch):
    monkeypatch.setattr(search.verdicts, "wins_round", lambda rival, run: False)  # nothing here is timed
    model, loader = mlp(), DataLoader(SlowDisk())
    optimizer = torch.optim.Adagrad(model.parameters(), lr=1e-4)
    result = amp_nb.tune(lambda: [train(model, x / 9, y, 1, optimizer) for x, y in loader], "fp32", steps=10)
    assert [run.label for run in result.runs] == ["fp32", "fp32 --workers 2", "fp32 --workers 4"]
    assert all(run.agrees for run in result.runs)
    assert loader.num_workers == 0 and not multiprocessing.active_children()


SET_UP = """
%load_ext amp_nb
import amp_nb, torch
from tests.support.memory import Stack
model, x = Stack(8, 12), torch.randn(6000, 8)  # about 38 MiB of activations
optimizer = torch.optim.Adagrad(model.parameters(), lr=1e-3)

def train(x, steps=99):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_line_that_fits():
    with Kernel(env=FAILING_ENV) as kernel:
        kernel.ok(SET_UP + LEAVE_ROOM)
        reply = kernel.ok("%%amp tune fp32 --memory 20MB --steps 3\ntrain(x)")
        plain, recomputed = kernel.report()["runs"]
        assert recomputed["memory_bytes"] < 20 * 2**20 < plain["memory_bytes"]
        assert (kernel.report()["best"], recomputed["agrees"]) == ("fp32 --recompute", True)
        assert "does not fit in 20.0 MiB" in reply.text

        kernel.ok("%%amp tune fp32 --memory 1000GB --steps 1\ntrain(x)")
        assert kernel.report()["runs"][0]["memory_bytes"] > plain["memory_bytes"] + 2**26  # the whole process

        kernel.ok("leave_room(26)")
        kernel.ok("%%amp tune fp32 --no-heal --steps 3\ntrain(x)")
        result = kernel.report()
        assert "can't allocate memory" in result["runs"][0]["error"]
        assert result["best"] == "fp32 --no-heal --recompute"
        kernel.ok(f"%%amp {result['best']}\ntrain(x, 2)")


def test_bad_memory_is_refused_before_anything_runs():
    with pytest.raises(amp_nb.AmpError, match="like 12GB"):
        amp_nb.tune(pytest.fail, memory="lots")
    with pytest.raises(amp_nb.AmpError, match="belongs to tune"):
        amp_nb.compare(pytest.fail, memory="1GB")


def test_compare_takes_fp8():
    pytest.importorskip("torchao")
    model, (x, y) = mlp(16, 32, 16), regression(32, 16)
    result = amp_nb.compare(lambda: train(model, x, y.repeat(1, 4), 9), "fp8", steps=4, emulate=True)
    assert (result.runs[1].precision, result.runs[1].agrees) == ("fp8", True)
    assert result.runs[1].details["outputs"]["distance"] > 0.01  # more than bf16's rounding
    assert type(model[0]) is torch.nn.Linear
