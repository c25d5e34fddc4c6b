"""The backend on torch.accelerator. Its rules run against a stated device, and its clock on a GPU."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import amp_nb
from amp_nb import backends
from amp_nb.backends.accelerator import AcceleratorBackend
from amp_nb.core.settings import Settings
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import make_plan
from amp_nb.spec.request import Request


@pytest.fixture
def register(monkeypatch):
    class Device:  # torch.device knows "tpu" only once torch_tpu has loaded
        def __init__(self, kind):
            self.type = kind

    def pretend(kind, available=True):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: Device(kind))
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: available)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
        monkeypatch.setattr(torch.xpu, "get_device_name", lambda index: "Arc")
        monkeypatch.setattr(torch.xpu, "is_bf16_supported", lambda including_emulation: including_emulation)

    return pretend


@pytest.mark.parametrize(
    ("kind", "asked", "runs"), [("tpu", "fp16", "bf16"), ("hpu", "auto", "bf16"), ("xpu", "16", "fp16")]
)
def test_a_registered_accelerator_is_chosen(register, kind, asked, runs):
    register(kind)
    runtime = amp_nb.detect()
    assert (runtime.device, runtime.device_count) == (kind, 2)
    assert make_plan(Request(asked), runtime).precision == runs
    assert type(backends.backend_for(runtime)) is AcceleratorBackend


def test_emulated_bf16_is_not_called_native(register):
    register("xpu")
    assert amp_nb.detect().support("bf16") == "emulated"


def test_torch_tpu_is_preferred_to_torch_xla(register, monkeypatch):
    register("tpu")
    monkeypatch.setenv("COLAB_TPU_1VM", "1")
    assert amp_nb.detect().device == amp_nb.detect("tpu").device == "tpu"


def test_torch_tpus_random_state_is_read_through_torch(register, monkeypatch):
    register("tpu")
    state = torch.arange(4)
    monkeypatch.setattr(torch.accelerator, "random", SimpleNamespace(get_rng_state=lambda: state), False)
    assert backends.backend_for(amp_nb.detect()).random_state() is state


@pytest.mark.parametrize(("precision", "during"), [("bf16", "highest"), ("fp32", "medium")])
def test_on_torch_tpu_what_a_bf16_run_leaves_in_fp32_is_fp32(register, monkeypatch, precision, during):
    register("tpu")
    settings = ["medium"]  # TorchTPU's default. It replaces these two functions too.
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: settings[-1])
    monkeypatch.setattr(torch, "set_float32_matmul_precision", settings.append)
    with ExitStack() as stack:
        Settings(SimpleNamespace(plan=make_plan(Request(precision), amp_nb.detect()), backend=None)).install(
            stack
        )
        assert settings[-1] == during
    assert settings[-1] == "medium"


def test_a_build_without_the_hardware_is_passed_over(register):
    register("xpu", available=False)
    with pytest.raises(AmpError, match="no xpu device"):
        amp_nb.detect("xpu")


@pytest.mark.parametrize("find", [amp_nb.detect, backends.assume])
def test_an_ipu_is_refused_with_the_reason(find):
    with pytest.raises(AmpError, match=r"PyTorch stops at 2\.0"):
        find("ipu")


@pytest.mark.gpu
def test_a_mark_waits_for_the_device():
    backend = AcceleratorBackend(amp_nb.detect("cuda"))
    x = torch.ones(64, 64, device="cuda")
    torch.cuda._sleep(50_000_000)
    total = (x @ x).mean()
    backend.mark()
    assert torch.cuda.current_stream().query()
    assert backend.read([total])(True) == [64.0]
