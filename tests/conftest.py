import gc
import os
import signal
import sys
from importlib.util import find_spec

# Before torch loads: tiny tensors gain nothing from threads, and two stacks may be testing at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# XLA is tested in kernels of its own. Here the frameworks would import torch_xla, which patches torch for good,
# and Lightning would have it query the cloud's metadata server.
HAS_XLA = find_spec("torch_xla") is not None
sys.modules["torch_xla"] = None

import pytest
import torch
from hypothesis import settings

from amp_nb.compat.autocast_blocks import own_autocast_blocks
from amp_nb.compat.autograd import may_be_recomputed
from amp_nb.session.history import STATE
from amp_nb.spec.request import Request
from tests.support import Kernel, t4

# A job that was started in the background ignores SIGINT, and so would the tests that press Stop.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", max_examples=100, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--foreach", action="store_true", help="make foreach the default of optimizers on the CPU"
    )


def why_not_on_this_gpu(item):
    how = os.environ.get("STANDIN_MISSING", "tests/support/t4/launch.py gives a stand-in")
    if item.get_closest_marker("t4") and not t4.ACTIVE:
        return f"needs the stand-in T4; {how}"
    if (real := item.get_closest_marker("real_gpu")) and (t4.ACTIVE or not torch.cuda.is_available()):
        return f"needs a real GPU, for {real.args[0]}"
    return None if torch.cuda.is_available() else f"needs a CUDA device; {how}"


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    # Files with slow tests go first, so that parallel workers end at about the same time.
    slow_files = {
        item.path for item in items if item.get_closest_marker("slow") or item.path.suffix == ".ipynb"
    }
    items.sort(key=lambda item: item.path not in slow_files)
    for item in items:
        if item.get_closest_marker("t4") or item.get_closest_marker("real_gpu"):
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") and (reason := why_not_on_this_gpu(item)):
            item.add_marker(pytest.mark.skip(reason=reason))
        if item.get_closest_marker("xla") and not HAS_XLA:
            item.add_marker(pytest.mark.skip(reason="needs torch_xla"))
        if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
            item.add_marker(pytest.mark.skip(reason="this torch has no TorchScript"))


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report as leaks what `quick_collections` has frozen


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A collection that walks all that torch and transformers have imported takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def foreach_by_default(pytestconfig):
    """With --foreach, optimizers take the path on a CPU that they take on CUDA."""
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("foreach"):
            optimizers = sys.modules["torch.optim.optimizer"]
            devices = [*optimizers._get_foreach_kernels_supported_devices(), "cpu"]
            patch.setattr(optimizers, "_get_foreach_kernels_supported_devices", lambda: devices)
        yield


@pytest.fixture(autouse=True)
def fresh_state():
    """Each test starts with no history. Its default device is the CPU, also on a machine with a GPU."""
    STATE.settled()
    STATE.default = Request(device="cpu") if torch.cuda.is_available() else Request()
    STATE.last = STATE.shown = None
    STATE.clear_history()


@pytest.fixture(autouse=True)
def no_block_stays_open():
    """Blames the test that left one, and not a later test that it would change."""
    yield
    assert (own_autocast_blocks(), may_be_recomputed()) == (0, False)


@pytest.fixture(scope="session")
def shared_kernel():
    with Kernel(env={"CUDA_VISIBLE_DEVICES": ""}) as started:
        yield started


@pytest.fixture
def kernel(shared_kernel):
    """A real kernel with amp_nb loaded, and with `torch`, `nn`, `F` and `amp_nb` imported."""
    # %reset collects garbage. What survives it is frozen, for the same reason as in `quick_collections`.
    shared_kernel.ok(
        "%reset -f\n__import__('gc').freeze()\n%reload_ext amp_nb\n%amp auto\n"
        "import amp_nb, torch\nimport torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0);"
    )
    return shared_kernel
