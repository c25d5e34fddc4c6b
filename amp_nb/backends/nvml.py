"""Asks NVIDIA's driver about its GPUs through NVML, which unlike torch.cuda does not start CUDA."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache

LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
MAX_NAME_BYTES = 96


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    cuda_major: int  # the newest major version of CUDA that it runs
    gpus: tuple[Gpu, ...]  # all of the machine's, whatever CUDA_VISIBLE_DEVICES says


@cache
def driver() -> Driver | None:
    """None where NVML is missing or does not answer."""
    try:
        return _ask(ctypes.CDLL(LIBRARY))
    except (OSError, AttributeError):
        return None


def _ask(library: ctypes.CDLL) -> Driver:
    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(*arguments):
            raise OSError(f"{function} returned {status}")

    def gpu(index: int) -> Gpu:
        handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        name = ctypes.create_string_buffer(MAX_NAME_BYTES)
        call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.pointer(handle))
        call("nvmlDeviceGetName", handle, name, MAX_NAME_BYTES)
        call("nvmlDeviceGetCudaComputeCapability", handle, ctypes.pointer(major), ctypes.pointer(minor))
        return Gpu(name.value.decode(errors="replace"), (major.value, minor.value))

    version, count = ctypes.c_int(), ctypes.c_uint()
    call("nvmlInit_v2")
    try:
        call("nvmlSystemGetCudaDriverVersion", ctypes.pointer(version))
        call("nvmlDeviceGetCount_v2", ctypes.pointer(count))
        return Driver(version.value // 1000, tuple(map(gpu, range(count.value))))
    finally:
        library.nvmlShutdown()
