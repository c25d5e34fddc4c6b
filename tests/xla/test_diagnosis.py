"""The guards on real torch_xla, on XLA:CPU."""

import pytest

from tests.support import Kernel

pytestmark = pytest.mark.xla

SET_UP = """
%load_ext amp_nb
%amp --device xla
import amp_nb, torch
from torch import nn
device = amp_nb.device()

def train(steps, bad_step=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        opt.zero_grad()
        model(torch.full((2, 4), torch.nan if step == bad_step else 1.0).to(device)).mean().backward()
        opt.step()
    return [weight.tolist() for weight in model.parameters()]
"""


@pytest.fixture(scope="module")
def xla():
    with Kernel(env={"PJRT_DEVICE": "CPU"}) as kernel:
        kernel.ok(SET_UP)
        yield kernel


def test_a_non_finite_loss_is_named_by_its_step(xla):
    xla.ok("%%amp bf16\ntrain(6, bad_step=4)")
    assert xla.report()["details"]["why"]["faults"][0]["step"] == 4


def test_keep_fp32(xla):
    xla.ok("%%amp bf16 --keep-fp32 1\ntrain(1)")
    dtypes = {each["name"]: each["dtype"] for each in xla.report()["modules"]}
    assert (dtypes["0"], dtypes["1"]) == ("bfloat16", "float32")
    shown = xla.ok("%amp hlo").text
    assert "stay off, by --keep-fp32" in shown and "did not" not in shown


def test_debug_measures_and_changes_nothing(xla):
    assert xla.ok("%%amp bf16\ntrain(2)").value == xla.ok("%%amp debug bf16\ntrain(2)").value
    assert all(layer["gradients"] for layer in xla.report()["details"]["debug"]["layers"])


def test_debug_explains_the_fault(xla):
    xla.ok("%%amp debug bf16\ntrain(3, bad_step=3)")
    fault = xla.report()["details"]["why"]["faults"][0]
    assert fault["verdict"] == "not-precision" and "the input to" in fault["cause"]


def test_debug_does_not_blame_the_cell_for_its_own_reads(xla):
    xla.ok("%%amp debug bf16\ntrain(6)")
    assert "xla-early-read" not in [each["code"] for each in xla.report()["findings"]]


def test_a_batch_left_on_the_cpu_is_not_blamed_on_bf16(xla):
    xla.run("%%amp bf16\nnn.Linear(4, 4).to(device)(torch.ones(2, 4))")
    report = xla.report()
    assert report["status"] == "error" and "error-hint" not in [each["code"] for each in report["findings"]]


ROOT = """%%amp debug bf16
class Root(nn.Module):
    def forward(self, x):
        return (x.tanh() - 2).sqrt()

model = nn.Sequential(nn.Linear(2, 2), Root(), nn.Flatten()).to(device)
model(torch.ones(2, 2).to(device)).mean().backward()
"""


def test_debug_names_the_op_inside_the_model(xla):
    xla.ok(ROOT)
    fault = xla.report()["details"]["why"]["faults"][0]
    assert (fault["verdict"], fault.get("type"), fault.get("op")) == ("not-precision", "Root", "sqrt"), fault
