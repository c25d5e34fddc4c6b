"""The stand-in T4 itself: the other GPU tests mean something only if it computes rightly and is as strict as CUDA."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import amp_nb
from tests.support import t4

pytestmark = pytest.mark.t4


class Attention(nn.Linear):
    def forward(self, x):
        query, key, value = super().forward(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if x.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Attention(8, 48),
        lambda: nn.LSTM(8, 8),
        lambda: nn.GRU(8, 8),
        lambda: nn.Sequential(nn.Conv1d(5, 5, 3), nn.Softmax(1), nn.Linear(6, 4), nn.LogSoftmax(2)),
    ],
    ids=["attention", "lstm", "gru", "softmax"],
)
def test_results_and_gradients_are_the_cpus(make):
    def outcome(model, x):
        output = model(x)
        output = output[0] if isinstance(output, tuple) else output
        output.sin().sum().backward()
        return [output, *(each.grad for each in model.parameters())]

    torch.manual_seed(0)
    model, x = make(), torch.randn(3, 5, 8)
    on_gpu = outcome(copy.deepcopy(model).cuda(), x.cuda())
    torch.testing.assert_close(on_gpu, outcome(model, x), check_device=False, atol=1e-4, rtol=1e-4)


def test_devices_do_not_mix_and_each_has_its_own_random_numbers():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).cuda() + torch.ones(2)
    on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(on_gpu)
    assert torch.equal(torch.rand(4, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_it_lags_until_the_host_waits_and_each_wait_is_counted():
    x, event = torch.ones(4, device="cuda"), torch.cuda.Event()
    with t4.lag(), t4.waits() as found:
        event.record()
        x.softmax(0).to("cpu", non_blocking=True)
        assert not event.query() and not found
        x.sum().item()
        x[x > 0]
        torch.ones(4).cuda()
        assert event.query()
    assert list(found.values()) == [1, 1, 1] and all("test_stand_in.py" in line for line in found)


def test_it_counts_products_in_the_dtype_that_reaches_it():
    x, before = torch.ones(4, 4, device="cuda"), t4.products_so_far()
    with torch.autocast("cuda"):
        x @ x @ x
    x.bfloat16() @ x.bfloat16()
    assert t4.products_so_far() - before == {"float16": 2, "bfloat16": 1}


def test_its_memory_runs_out():
    with t4.spare_memory(50):
        held = torch.empty(40 * 2**20, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            held.clone()
    assert held.clone().is_cuda


def after_a_bad_index():
    runtime, x = amp_nb.detect(), torch.ones(4, device="cuda")
    for use in (lambda: x[torch.tensor([9]).cuda()], x.sum):
        with pytest.raises(RuntimeError, match="device-side assert"):
            use()
    return runtime.device_name, runtime.native


def test_it_can_be_an_l4_and_an_assert_ends_it_for_good():
    assert t4.alone(after_a_bad_index, env=t4.L4) == ("NVIDIA L4", ("bf16", "fp16"))
    assert amp_nb.detect().device_name == "Tesla T4"


def test_bitsandbytes_runs():
    pytest.importorskip("bitsandbytes")
    layer, x = t4.bitsandbytes().nn.Linear4bit(64, 64, quant_type="nf4"), torch.randn(2, 64)
    expected = F.linear(x, layer.weight.data, layer.bias)
    assert (layer.cuda()(x.cuda()).cpu() - expected).norm() < 0.2 * expected.norm()
