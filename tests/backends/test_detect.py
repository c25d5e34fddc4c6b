import socket

import pytest
import torch

import amp_nb
from amp_nb.backends import cuda
from amp_nb.backends.host import detect_host


@pytest.mark.parametrize(
    ("environ", "host"),
    [
        ({}, "terminal"),
        ({"COLAB_RELEASE_TAG": "x"}, "colab"),
        ({"COLAB_RELEASE_TAG": "x", "KAGGLE_KERNEL_RUN_TYPE": "Interactive"}, "kaggle"),
    ],
)
def test_host(environ, host):
    assert detect_host(environ) == host


def test_a_kernel_is_jupyter(kernel):
    assert kernel.get("amp_nb.detect().host") == "jupyter"


def test_detection_opens_no_socket(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    runtime = amp_nb.detect("cpu")
    assert sorted(runtime.native + runtime.emulated) == ["bf16", "fp16"]
    assert torch.__version__.startswith(runtime.versions["torch"].partition("+")[0])
    assert amp_nb.device() == torch.device("cpu")


def test_an_amd_gpu_has_both_types():
    assert cuda.from_properties("MI100", (6, 0), rocm=True).native == ("bf16", "fp16")


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine without MPS")
def test_an_absent_device_names_those_present():
    with pytest.raises(amp_nb.AmpError, match="--device cpu"), amp_nb.amp(device="mps"):
        pytest.fail("the body ran")
