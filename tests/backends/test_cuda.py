"""The CUDA backend against stand-ins for the driver. tests/integration/test_gpu.py has the real thing."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import amp_nb
from amp_nb.backends import cuda, nvml
from amp_nb.session.session import started_backend
from amp_nb.spec.plan import choose_auto
from amp_nb.spec.request import Request

T4, L4 = ("Tesla T4", (7, 5)), ("NVIDIA L4", (8, 9))


@pytest.mark.parametrize(
    ("name", "picked"),
    [
        *((name, "fp32") for name in ("GeForce GTX 1660 Ti", "Quadro T1000", "NVIDIA T600", "GeForce MX450")),
        *((name, "fp16") for name in ("Tesla T4", "GRID T4-16Q", "GeForce RTX 2060", "Quadro RTX 4000")),
    ],
)
def test_auto_gives_fp16_only_to_a_turing_gpu_with_tensor_cores(name, picked):
    assert choose_auto(cuda.from_properties(name, (7, 5)))[0] == picked


class Nvml:
    def __init__(self, gpus, version):
        self.gpus, self.version = gpus, version
        self.nvmlInit_v2 = self.nvmlShutdown = lambda: 0

    def nvmlSystemGetCudaDriverVersion(self, version):
        version[0] = self.version

    def nvmlDeviceGetCount_v2(self, count):
        count[0] = len(self.gpus)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle[0] = index + 1

    def nvmlDeviceGetName(self, handle, name, size):
        name.value = self.gpus[handle.value - 1][0].encode()

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major[0], minor[0] = self.gpus[handle.value - 1][1]


@pytest.fixture
def machine(monkeypatch):
    """Installs GPUs, and returns the list of the calls that would have started CUDA."""

    def install(*gpus, driver=12080, usable=True):
        starts = []
        answers = {
            "is_available": usable,
            "get_device_name": gpus[-1][0],
            "get_device_capability": gpus[-1][1],
        }
        for name in (*answers, "init", "current_device", "reset_peak_memory_stats", "synchronize"):
            monkeypatch.setattr(torch.cuda, name, lambda *_, n=name: starts.append(n) or answers.get(n))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.version, "cuda", "12.6")
        monkeypatch.setattr(ctypes, "CDLL", lambda name: Nvml(gpus, driver))
        monkeypatch.setattr(nvml, "driver", nvml.driver.__wrapped__)
        return starts

    return install


def test_neither_detection_nor_an_empty_run_starts_cuda(machine):
    starts = machine(T4, T4)
    runtime = amp_nb.detect()
    assert (runtime.device_name, runtime.capability, runtime.device_count) == (*T4, 2)
    with amp_nb.amp(device="cuda", env="CUDA_LAUNCH_BLOCKING=1", quiet=True):
        assert amp_nb.device().type == "cuda"
    assert starts == []


def test_unlike_gpus_are_told_apart_by_cuda(machine):
    machine(T4, L4)
    assert amp_nb.detect("cuda:1").capability == (8, 9)


def test_a_gpu_whose_driver_is_too_old_is_passed_over(machine):
    machine(T4, driver=11040, usable=False)
    assert amp_nb.detect().device == "cpu"


@pytest.fixture
def three_gpus(monkeypatch):
    """A backend, and each GPU's clock in milliseconds. GPU 0 is the current one."""
    clocks = [0.0, 0.0, 0.0]

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self, stream):
            self.device, self.time = stream.index, clocks[stream.index]

        def elapsed_time(self, later):
            assert later.device == self.device
            return later.time - self.time

    stand_ins = {
        "Event": Event,
        "init": lambda: None,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "current_device": lambda: 0,
        "current_stream": lambda index: SimpleNamespace(index=index),
        "max_memory_allocated": [1, 20, 300].__getitem__,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return started_backend(replace(cuda.from_properties(*T4), device_count=3), Request()), clocks


def test_time_and_memory_follow_the_weights(three_gpus):
    backend, clocks = three_gpus
    backend.follow(map(torch.device, ["cpu", "cuda:1"]))
    start = backend.mark()
    clocks[:] = 9000, 250, 9000
    assert (backend.seconds_between(start, backend.mark()), backend.memory()) == (0.25, 20)


def test_a_model_on_further_gpus_can_join_between_two_marks(three_gpus):
    backend, clocks = three_gpus
    first = backend.mark()
    backend.follow(map(torch.device, ["cuda:1", "cuda:2"]))
    clocks[:] = 100, 100, 100
    second = backend.mark()
    clocks[:] = 110, 200, 600
    assert (backend.seconds_between(first, second), backend.seconds_between(second, backend.mark())) == (
        0.1,
        0.5,
    )
    assert backend.memory() == 320


def test_values_on_the_host_are_read_there(three_gpus):
    values = [torch.tensor(1.5), torch.tensor([True]), torch.tensor(3, dtype=torch.bfloat16)]
    assert three_gpus[0].read(values)(False) == [1.5, 1.0, 3.0]
