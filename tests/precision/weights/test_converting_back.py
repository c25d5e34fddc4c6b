"""The end of a run: it may be interrupted at any line, and it may run out of memory."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from amp_nb.precision.weights.part import Weights
from amp_nb.session.runner import plan_for
from amp_nb.session.session import Session
from amp_nb.spec.request import Request
from amp_nb.state.cells import Cell
from tests.support import ROOT, mlp, regression, same_bits, train, weights
from tests.support.memory import FAILING_ENV, LEAVE_ROOM


def interrupted(function, line):
    """Whether `function` ran this many lines of the code that converts weights, where it is then stopped."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_globals["__name__"].startswith(("amp_nb.precision.weights", "amp_nb.state.optimizer")):
            return None
        if event == "line" and frame.f_code.co_name != "forget" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("bf16-true", torch.float32),
        ("fp16-master", torch.float32),
        ("fp16", torch.bfloat16),
        ("bf16", torch.bfloat16),
    ],
)
def test_it_can_be_started_again_after_an_interrupt(precision, dtype):
    for line in itertools.count(0, 13):
        model, (x, y) = mlp().to(dtype), regression()
        model[0].requires_grad_(False).weight[0, 0] = 1e-9
        before, optimizer = weights(model[0]), torch.optim.Adam(model.parameters(), 1e-5)
        session = Session(plan_for(Request(precision, device="cpu", check=False), Cell()), Cell())
        (part,) = [each for each in session._parts if isinstance(each, Weights)]
        session.start()
        try:
            train(model, x, y, 1, optimizer)
            was_stopped = interrupted(part.hand_over, line)
        finally:
            session.stop()
        assert same_bits(weights(model[0]), before)
        head = model[2].weight
        assert {head.dtype, head.grad.dtype, optimizer.state[head]["exp_avg"].dtype} == {dtype}
        if not was_stopped:
            break
    assert line > 100


OUT_OF_MEMORY = """
import torch, amp_nb

def train(model, optimizer):
    optimizer.zero_grad()
    sum(each[:4].float().square().sum() for each in model.parameters()).backward()
    optimizer.step()

def dtypes(model, optimizer):
    found = ((w, w.grad, optimizer.state[w]["exp_avg"], optimizer.state[w]["exp_avg_sq"]) for w in model.parameters())
    return {each.dtype for group in found for each in group}

for room in (None, 3, 12):
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(2**18) for _ in range(8)))
    optimizer, error = torch.optim.Adam(model.parameters(), 0.1), None
    try:
        with amp_nb.amp("bf16-true", quiet=True, check=False):
            with torch.no_grad():
                model(torch.ones(2**18))
            train(model, optimizer)
            learnt = model[0].weight[0].item()
            leave_room(room)
    except amp_nb.AmpError as raised:
        error = str(raised)
    leave_room(None)
    assert dtypes(model, optimizer) == {torch.bfloat16 if room else torch.float32}, dtypes(model, optimizer)
    assert model[0].weight[0].item() == learnt < 1
    assert (error is not None and "no room" in error and "model.to(torch.float32)" in error) == bool(room), error
    train(model, optimizer)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_with_no_room_everything_stays_converted_and_the_run_fails():
    environment = {**os.environ, **FAILING_ENV, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", LEAVE_ROOM + OUT_OF_MEMORY]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
