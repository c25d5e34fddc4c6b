"""Real allocation failures, in a kernel whose address space is limited."""

import re
import sys

import pytest

from tests.support import Kernel
from tests.support.memory import FAILING_ENV, LEAVE_ROOM

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")

SET_UP = """
%load_ext amp_nb
import amp_nb, gc, torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(1024)), nn.Parameter(torch.zeros(1024))

    def forward(self, x):
        return (x * self.gain + self.shift).relu().abs().abs().abs().abs().abs()

def start(depth):
    global model, optimizer
    model = nn.Sequential(*(Block() for _ in range(depth)))
    for block in model:
        block.register_forward_hook(lambda *_: None)  # torch then calls it through a closure over its input
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def train(rows):
    x = torch.ones(rows, 1024)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
"""
ROOM = 120  # MiB. At 512 rows, each block keeps 12, so 20 blocks need twice this.


@pytest.fixture(scope="module")
def started():
    with Kernel(env=FAILING_ENV) as kernel:
        kernel.ok(SET_UP + LEAVE_ROOM)
        # What is imported on first use has to be loaded before there is a limit.
        kernel.run("%%amp fp32 --recompute\nstart(2)\ntrain(1)\nmodel(torch.ones(3))")
        yield kernel


@pytest.fixture
def kernel(started):
    started.run("leave_room(None)\nstart(20)\n1 / 0")  # the error replaces the last traceback
    started.ok(f"gc.collect()\nleave_room({ROOM})\nbefore = address_space()")
    return started


def held_mebibytes(kernel):
    return kernel.get("address_space() - before") / 2**20


def test_a_model_that_needs_twice_the_room_trains(kernel):
    reply = kernel.ok("%%amp fp32\ntrain(512)")
    report = kernel.report()
    assert report["steps"] == 2 and [each["step"] for each in report["cures"]] == [1]
    assert "--recompute" in reply.text and "× Block" in reply.text
    assert "--recompute" not in kernel.ok("%amp memory").text


@pytest.mark.parametrize(
    "cell",
    [
        "%%amp fp32 --no-heal\ntrain(512)",
        "%%time\n%%amp fp32 --no-heal\ntrain(512)",
        "with amp_nb.amp('fp32', heal=False):\n    train(512)",
    ],
)
def test_a_failed_cell_frees_its_tensors_and_advises_what_fits(kernel, cell):
    reply = kernel.run(cell, timeout=120)
    assert "allocate memory" in reply.traceback and re.search(r"-> \d+ +model\(x\).mean", reply.traceback)
    assert held_mebibytes(kernel) < ROOM / 6
    assert re.search(r"weights \d+ KiB .* activations 1\d\d MiB", reply.text) and "%pdb on" in reply.text
    assert "512×1024, 2.00 MiB" in reply.text and "Add --recompute" in reply.text
    kernel.ok("%%amp fp32 --no-heal --recompute\ntrain(512)")


def test_it_advises_a_smaller_batch_when_recomputing_is_not_enough(kernel):
    reply = kernel.run("%%amp fp32\ntrain(4096)")
    assert held_mebibytes(kernel) < ROOM / 6
    assert "a batch of 2048 in place of 4096, and accumulate gradients over 2 times" in reply.text
    assert "Add --recompute" not in reply.text and "cured" not in reply.text


def test_a_later_and_larger_batch_is_the_one_that_is_judged(kernel):
    reply = kernel.run("%%amp fp32 --recompute\nfor rows in 8, 8, 8, 4096:\n    train(rows)")
    assert "a batch of 2048 in place of 4096" in reply.text


def test_graphs_that_pile_up_get_no_advice_on_the_batch_size(kernel):
    reply = kernel.run(
        "%%amp fp32 --no-heal\ntrain(8)\ntrain(8)\nkept = []\nwhile True:\n    kept.append(model(torch.ones(8, 1024)))"
    )
    kernel.ok("del kept")
    assert "torch.no_grad()" in reply.text and "in place of" not in reply.text


def test_a_second_try_draws_the_same_numbers_from_the_models_own_generator(kernel):
    kernel.ok(
        "generator = torch.Generator().manual_seed(0)\n"
        "class Noisy(Block):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) * torch.rand((), generator=generator)\n"
        "model[0] = Noisy()\nexpected = torch.rand(3, generator=torch.Generator().manual_seed(0))[2]"
    )
    kernel.ok("%%amp fp32\ntrain(512)")
    assert kernel.report()["cures"] and kernel.get("bool(torch.rand((), generator=generator) == expected)")


def test_variables_that_hold_a_graph_are_named(kernel):
    reply = kernel.run(
        "%%amp fp32\nloss = model(torch.ones(8, 1024)).mean()\nloss.backward()\n"
        "out = model(torch.ones(8, 1024))\ntorch.empty(2**30)"
    )
    assert "del out." in reply.text  # not loss, whose activations the backward pass has freed
    kernel.ok("del out, loss")


def test_pdb_keeps_the_tensors_for_debugging(kernel):
    kernel.ok("get_ipython().InteractiveTB.debugger = get_ipython().debugger = lambda force: None\n%pdb on")
    try:
        assert kernel.run("%%amp fp32 --no-heal\nleave_room(100)\ntrain(512)").status == "error"
        assert held_mebibytes(kernel) > ROOM / 2
    finally:
        kernel.ok("%pdb off")
