"""Finding a TPU, and a torch_xla that cannot start. Nothing here imports torch_xla."""

import os
import sys
from dataclasses import replace

import pytest

import amp_nb
from amp_nb import backends
from amp_nb.backends.xla import XlaBackend, cell_uses_xla, find_tpu, hardware, install
from amp_nb.spec.errors import AmpError
from amp_nb.spec.plan import make_plan
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime

NETWORK_CARD, V5E = ("0x1ae0", "0x0042"), ("0x1ae0", "0x0063")
COLAB = {"torch": "2.9.0+cpu", "torch_xla": "2.9.0", "torchvision": "0.24.0"}
TOO_NEW = {"torch": "2.14.1", "torch_xla": "2.9.0", "torchvision": "0.29.1"}


def bus(root, *devices):
    for slot, (vendor, device) in enumerate(devices):
        folder = root / f"0000:00:0{slot}.0"
        folder.mkdir()
        (folder / "vendor").write_text(vendor + "\n")
        (folder / "device").write_text(device + "\n")
    return root


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_xla")  # the bar that conftest.py puts up would hide an import
    for name in ("PJRT_DEVICE", "COLAB_TPU_1VM", "ISTPUVM", "TPU_LIBRARY_PATH"):
        monkeypatch.setenv(name, "")  # so that it is put back even if the test sets it
        monkeypatch.delenv(name)
    yield
    assert "torch_xla" not in sys.modules


@pytest.fixture
def tpu_host(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "PCI_DEVICES", bus(tmp_path, NETWORK_CARD, V5E))


@pytest.fixture
def broken_torch_xla(tmp_path_factory, monkeypatch):
    """What a wheel built for another torch does on import."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "torch_xla").mkdir()
    (folder / "torch_xla" / "__init__.py").write_text("raise ImportError('_XLAC.so: undefined symbol: _ZN5')")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize(
    ("devices", "found"),
    [
        ([NETWORK_CARD, V5E], ("TPU v5e", 1)),
        ([("0x1ae0", "0x0027")] * 4, ("TPU v2/v3", 8)),
        ([("0x1ae0", "0x006f")] * 8, ("TPU v6e", 8)),
        ([NETWORK_CARD], None),
        ([("0x10de", "0x0063")], None),
        ([], None),
    ],
)
def test_chips_are_known_by_vendor_and_device(tmp_path, devices, found):
    tpu = find_tpu(bus(tmp_path, *devices), {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"})
    assert (tpu and (tpu.name, tpu.devices)) == found


@pytest.mark.parametrize(
    ("environ", "found"),
    [
        ({"COLAB_TPU_1VM": "1", "TPU_ACCELERATOR_TYPE": "v5e-1"}, ("TPU v5e", 1)),
        ({"ISTPUVM": "1", "TPU_ACCELERATOR_TYPE": "v5litepod-8"}, ("TPU v5e", 8)),
        ({"ISTPUVM": "1"}, ("TPU", 1)),
        ({"COLAB_TPU_1VM": ""}, None),
        ({"PJRT_DEVICE": "CPU"}, None),
    ],
)
def test_hosts_that_hide_the_bus(tmp_path, environ, found):
    tpu = find_tpu(tmp_path / "missing", environ)
    assert (tpu and (tpu.name, tpu.devices)) == found


def test_a_tpu_comes_first_and_runs_bf16(tpu_host):
    runtime = amp_nb.detect()
    assert (runtime.device, runtime.device_name, runtime.native) == ("xla", "TPU v5e", ("bf16",))
    assert amp_nb.detect("tpu") == runtime
    assert amp_nb.detect("cpu").accelerator == "xla"
    plan = make_plan(Request("fp16"), runtime)
    assert (plan.precision, plan.loss_scale, plan.findings[0].code) == ("bf16", "off", "fp16-became-bf16")
    with pytest.raises(AmpError, match="TPU v5e cannot run fp64"):
        make_plan(Request("fp64"), runtime)
    assert "PJRT_DEVICE" not in os.environ


def test_the_users_pjrt_device_stands_on_a_tpu_host(tpu_host, monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    assert amp_nb.detect().device_name == "XLA:CPU"


def test_an_installed_torch_xla_changes_nothing(broken_torch_xla, monkeypatch):
    source = "import torch_xla\nmodel.to(torch_xla.device())"
    assert not cell_uses_xla({}, source)
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    assert backends.detect(None, {}, "model(x)  # not torch_xla.device()").device != "xla"
    assert backends.detect(None, {}, f"text = {source!r}; kind = 'xla'").device != "xla"
    assert not cell_uses_xla({}, "import torch_xla\nif device.type == 'xla': pass")
    assert cell_uses_xla({}, "import torch_xla\nmodel.to('xla:0')")
    assert backends.detect(None, {}, source).device == "xla"


def start(versions):
    XlaBackend(Runtime(device="xla", versions=versions)).start()


def test_a_mismatch_gives_the_pip_line_before_any_import(broken_torch_xla, tpu_host):
    with pytest.raises(AmpError, match=r"works only with torch 2\.9") as error:
        start(TOO_NEW)
    assert str(error.value).endswith('%pip install torch==2.9.0 torchvision==0.24.0 "torch_xla[tpu]==2.9.0"')
    shown = XlaBackend(replace(amp_nb.detect(), versions=TOO_NEW)).flags()
    assert shown["problem"] == str(error.value)


def test_a_supported_torch_is_kept():
    assert install.cure({"torch": "2.8.0", "torch_xla": "2.9.0"}, False).endswith("install torch_xla==2.8.0")
    assert install.cure({"torch": "2.11.0"}, False).endswith("install torch==2.9.0 torch_xla==2.9.0")


def test_a_missing_libtpu_gives_the_pip_line(broken_torch_xla, tpu_host):
    with pytest.raises(AmpError, match=r'libtpu.*%pip install "torch_xla\[tpu\]==2.9.0"$'):
        start(COLAB)


def test_an_undefined_symbol_gives_the_pip_line(broken_torch_xla):
    with pytest.raises(AmpError, match=r"built for another torch.*pip install --force-reinstall") as error:
        start(COLAB)
    assert "undefined symbol" not in str(error.value)


def test_a_missing_torch_xla_gives_the_pip_line_and_export_still_works(monkeypatch):
    monkeypatch.setattr(install, "find_spec", lambda name: None)
    with pytest.raises(AmpError, match=r"not installed.*%pip install .*torch_xla==2\.9"):
        amp_nb.detect("xla")
    assert backends.assume("xla").native == ("bf16",)


def test_options_that_cannot_work_are_refused(broken_torch_xla, monkeypatch):
    backend = XlaBackend(Runtime(device="xla"))
    with pytest.raises(AmpError, match="Leave out --strategy"):
        backend.prepare(Request(nproc=2, strategy="fsdp"))
    monkeypatch.setenv("PJRT_DEVICE", "CUDA")
    with pytest.raises(AmpError, match="use --device cuda"):
        backend.start()
