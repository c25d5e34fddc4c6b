"""CUDA's and MPS's own casting rules, on fake tensors. CPU autocast has different ones."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor, FakeTensorMode

from amp_nb.backends import cuda, mps
from amp_nb.backends.base import Backend
from amp_nb.session.session import Session
from amp_nb.spec.plan import make_plan
from amp_nb.spec.request import Request
from amp_nb.state.cells import Cell
from tests.support import codes, mlp, regression, train

T4, A100 = cuda.from_properties("Tesla T4", (7, 5)), cuda.from_properties("A100", (8, 0))


@pytest.fixture
def session(monkeypatch):
    # There is no device to keep time, so the host does.
    monkeypatch.setattr("amp_nb.session.session.backend_for", Backend)
    sessions = []

    def start(precision, runtime, **options):
        sessions.append(Session(make_plan(Request(precision, **options), runtime), Cell()))
        sessions[-1].start()
        return sessions[-1]

    yield start
    for each in sessions:
        each.stop()


@pytest.mark.parametrize(
    ("precision", "runtime", "dtype"),
    [
        ("auto", T4, torch.float16),
        ("auto", A100, torch.bfloat16),
        ("16", A100, torch.float16),
        ("16", mps.from_macos(True), torch.float16),
    ],
)
def test_the_devices_policy_applies(session, precision, runtime, dtype):
    x = FakeTensor(FakeTensorMode(), torch.empty(4, 4, device="meta"), torch.device(runtime.device, 0))
    running = session(precision, runtime, scope="cell")
    half = F.linear(x, x)
    assert (half.dtype, half.relu().dtype) == (dtype, dtype)
    assert {half.softmax(1).dtype, F.layer_norm(half, [4]).dtype, half.sum().dtype} == {torch.float32}
    assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
    running.stop()
    assert F.linear(x, x).dtype == torch.float32


def test_a_model_left_on_the_cpu_is_reported_as_it_ran(session):
    running = session("auto", T4)
    train(mlp(), *regression())
    running.stop()
    report = running.report()
    assert (report.precision, report.device) == ("fp32", "cpu")
    assert "model-on-cpu" in codes(report)
