"""For tests of 16-bit checkpoints: a CPU that is described as a GPU would be, and the dtypes that really multiply."""

from contextlib import contextmanager

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from amp_nb.spec.runtime import Runtime


def _described_as(monkeypatch, name, native):
    emulated = tuple(each for each in ("bf16", "fp16") if each not in native)
    runtime = Runtime(device_name=name, native=native, emulated=emulated)
    monkeypatch.setattr("amp_nb.backends.cpu.describe", lambda: runtime)


@pytest.fixture
def like_a_t4(monkeypatch):
    _described_as(monkeypatch, "T4", ("fp16",))


@pytest.fixture
def like_an_a100(monkeypatch):
    _described_as(monkeypatch, "A100", ("bf16", "fp16"))


@contextmanager
def products():
    """The dtypes of the matrix products inside the block, forward and backward."""
    seen = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "linear", "matmul", "gemm_4bit"):
                seen.add(args[0].dtype)
            return op(*args, **(kwargs or {}))

    with Watcher():
        yield seen
