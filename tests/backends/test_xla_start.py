"""What can be chosen only once in a process: flags, the order of the start, and SPMD."""

import pytest

from tests.support import Kernel

pytestmark = pytest.mark.xla

SET_UP = """
%load_ext amp_nb
import amp_nb, os, sys, torch
from torch import nn
for name in ("PJRT_DEVICE", "CPU_NUM_DEVICES"):
    os.environ.pop(name, None)
torch.manual_seed(1)
X = torch.randn(48, 4)
Y = X[:, :1] - X[:, 1:2]
"""
TRAIN = """
device = amp_nb.device()
torch.manual_seed(0)
model = nn.Linear(4, 1).to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in zip(X.split(8), Y.split(8)):
    x = x.to(device)
    opt.zero_grad()
    nn.functional.mse_loss(model(x), y.to(device)).backward()
    opt.step()
"""


def started():
    kernel = Kernel(env={"CUDA_VISIBLE_DEVICES": ""})
    kernel.ok(SET_UP)
    return kernel


def codes(report):
    return {finding["code"] for finding in report["findings"]}


@pytest.fixture(scope="module")
def late():
    """A backward pass on the CPU, and then XLA with XLA_USE_BF16."""
    with started() as kernel:
        kernel.ok(f"%%amp fp32\n{TRAIN}")
        untouched = kernel.get("(device.type, 'torch_xla' in sys.modules, 'PJRT_DEVICE' in os.environ)")
        kernel.ok(f"%%amp fp32 --device xla --env XLA_USE_BF16=1\n{TRAIN}")
        yield kernel, untouched, kernel.report()


def test_an_installed_torch_xla_is_not_imported(late):
    assert late[1] == ("cpu", False, False)


def test_flags_are_set_for_the_user(late):
    names = "PJRT_DEVICE", "XLA_HLO_DEBUG", "XLA_USE_BF16"
    assert late[0].get(f"list(map(os.environ.get, {names}))") == ["CPU", "1", None]


def test_a_late_start_still_trains_and_says_to_restart(late):
    kernel, _, report = late
    assert report["steps"] == 6
    assert kernel.get("round(model.weight[0, 0].item())") == 1
    assert kernel.get("torch.autograd.is_multithreading_enabled()")
    assert "restart the kernel" in kernel.ok("amp_nb.device()").stderr


def test_the_bf16_flag_is_reported_as_it_ran(late):
    kernel, _, report = late
    assert kernel.get("str(model.weight.dtype)") == "torch.float32"
    assert (report["precision"], "xla-bf16-flag" in codes(report)) == ("bf16", True)
    assert [(each["dtype"], each["param_dtype"]) for each in report["modules"]] == [("bfloat16", "bfloat16")]
    assert {op["dtype"] for op in report["ops"]} == {"bfloat16"}
    assert "f32[8" not in report["hlo"]


def test_the_bf16_flag_outlives_its_cell(late):
    kernel = late[0]
    kernel.ok(f"%%amp fp32\n{TRAIN}")
    assert kernel.report()["precision"] == "bf16"
    assert "Restart the kernel" in kernel.run(f"%%amp --env XLA_USE_BF16=0\n{TRAIN}").stderr


@pytest.fixture(scope="module")
def spmd():
    with started() as kernel:
        kernel.ok("%env CPU_NUM_DEVICES=4\n%amp --device xla\namp_nb.device()")
        yield kernel


def test_four_devices_share_each_batch(spmd):
    assert "Restart the kernel" in spmd.run(f"%%amp --nproc 2\n{TRAIN}").stderr
    spmd.ok(f"%%amp bf16 --nproc 4\n{TRAIN}")
    report, sharded = spmd.report(), spmd.get("model.weight[0].tolist()")
    assert (report["precision"], report["steps"], report["findings"]) == ("bf16", 6, [])
    assert report["compiles"] <= 4 and "SPMD" in report["check"]["message"]
    assert "sharding={devices=[4,1]" in report["hlo"]
    spmd.ok("import torch_xla")
    assert spmd.get("[tuple(s.shape) for s, _ in torch_xla._XLAC._get_local_shards([x])[0]]") == [(2, 4)] * 4
    spmd.ok(f"%%amp fp32 --device cpu\n{TRAIN}")
    assert sharded == pytest.approx(spmd.get("model.weight[0].tolist()"), abs=0.01)


def test_a_batch_that_cannot_be_split_is_named(spmd):
    spmd.ok("%%amp --nproc 4\nnn.Linear(4, 4).to(amp_nb.device())(X[:2].to(amp_nb.device()))")
    assert "xla-not-sharded" in codes(spmd.report())
