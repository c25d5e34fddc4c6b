"""A stand-in T4: real `cuda:0` tensors, computed by the CPU's kernels. launch.py starts Python on it.

torch's own code runs for CUDA's autocast, the autograd thread, the caching allocator, streams, events, generators and
the choice of attention kernel. So it shows logic, dtypes, memory and waits, and nothing about speed. It has no cuDNN,
Triton, flash attention, CUDA graphs, NCCL, sparse or nested tensors, or second GPU. An assert surfaces at once.

Mark a test `t4` if it uses the controls below, `gpu` if any CUDA device will do, and `real_gpu` if this one will not.
"""

import collections
import contextlib
import ctypes
import gc
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from tests.support import ROOT

Result = TypeVar("Result")

ACTIVE = "t4_kernels" in sys.modules
# For `Kernel(env=...)` and `alone(env=...)`, since torch reads a device's properties only once.
L4 = {"STANDIN_GPU": "L4"}
# Frames that only pass a call on, and so are never the cause of a wait.
_PASSING_ON = re.compile(r"/torch/(?!optim|amp)|/support/t4/|amp_nb/(precision/scope|compat/\w*modes)\.py")


def _variable(name: str) -> ctypes.c_long:
    runtime = ctypes.CDLL(os.path.join(os.environ["STANDIN_LIBRARIES"], "libcuda.so.1"))
    return ctypes.c_long.in_dll(runtime, f"standin_{name}")


@contextlib.contextmanager
def _set(name: str, value: int) -> Iterator[None]:
    variable = _variable(name)
    before, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = before


def lag(kernels: int = 1000) -> contextlib.AbstractContextManager[None]:
    """The device stays this many kernels behind the host, until the host waits for it."""
    return _set("lag", kernels)


@contextlib.contextmanager
def spare_memory(mib: float) -> Iterator[None]:
    """The device has this much room beyond what is reserved now. torch reserves 2 or 20 MiB at a time, or more."""
    gc.collect()
    torch.cuda.empty_cache()
    with _set("capacity", _variable("used").value + int(mib * 2**20)):
        yield


@contextlib.contextmanager
def waits(depth: int = 1) -> Iterator[collections.Counter[str]]:
    """Counts the host's waits by the lines that caused them. An event is waited for only if the device lags."""
    found: collections.Counter[str] = collections.Counter()

    def note() -> None:
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        callers = [
            f"{'/'.join(Path(file).parts[-2:])}:{line}"
            for file, line in stack
            if not _PASSING_ON.search(file)
        ]
        found[" < ".join(callers[:depth])] += 1

    callback = ctypes.CFUNCTYPE(None)(note)
    with _set("on_wait", ctypes.cast(callback, ctypes.c_void_p).value or 0):
        yield found


def products_so_far() -> collections.Counter[str]:
    """The matrix products and convolutions that have reached the device, by dtype. Subtract an earlier count."""
    dtypes = "float32", "float16", "bfloat16"
    return collections.Counter({dtype: _variable(f"{dtype}_products").value for dtype in dtypes})


def bitsandbytes() -> ModuleType:
    """Imports it, and on the stand-in has its CPU kernels run in place of its CUDA ones."""
    import bitsandbytes

    if ACTIVE:
        sys.modules["t4_kernels"].replace_kernels("bitsandbytes")
    return bitsandbytes


def alone(function: Callable[..., Result], *args: Any, env: dict[str, str] | None = None) -> Result:
    """Calls a module's function in a process of its own, as a case that may end in a device-side assert needs."""
    program = (
        "import os, pathlib, pickle, sys; function, args = pickle.load(sys.stdin.buffer); "
        "pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(function(*args))); "
        "os._exit(0)"  # torch can abort if Python shuts down while its autograd thread is still tidying up
    )
    with tempfile.NamedTemporaryFile() as result:
        done = subprocess.run(
            [sys.executable, "-c", program, result.name],
            input=pickle.dumps((function, args)),
            env={**os.environ, **(env or {})},
            cwd=ROOT,
            stderr=subprocess.PIPE,
        )
        assert done.returncode == 0, done.stderr.decode()
        return pickle.load(result)
