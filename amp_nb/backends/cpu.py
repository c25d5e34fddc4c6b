"""The CPU."""

import contextlib
import mmap
import platform
import sys
from functools import cache
from pathlib import Path

from amp_nb.backends.base import Backend
from amp_nb.compat.hardware import x86_native_precisions
from amp_nb.spec.runtime import Runtime

# Names in /proc/cpuinfo, on x86 and on Arm. f16c is absent because it only converts.
INSTRUCTIONS = {"bf16": {"avx512_bf16", "amx_bf16", "bf16", "svebf16"}, "fp16": {"avx512_fp16", "amx_fp16"}}


def from_cpuinfo(cpuinfo: str, also_native: set[str]) -> Runtime:
    fields = {
        key.strip(): value.strip() for key, _, value in (x.partition(":") for x in cpuinfo.splitlines())
    }
    flags = set((fields.get("flags") or fields.get("Features", "")).split())
    native = tuple(name for name, needs in INSTRUCTIONS.items() if needs & flags or name in also_native)
    return Runtime(
        device_name=fields.get("model name") or f"{platform.machine()} CPU".strip(),
        native=native,
        emulated=tuple(name for name in INSTRUCTIONS if name not in native),
    )


@cache
def describe() -> Runtime:
    cpuinfo = ""
    with contextlib.suppress(OSError):
        cpuinfo = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return from_cpuinfo(cpuinfo, x86_native_precisions())


def resident_bytes() -> int | None:
    if sys.platform != "linux":
        return None
    with open("/proc/self/statm", "rb", buffering=0) as statm:
        return int(statm.read().split()[1]) * mmap.PAGESIZE


class CpuBackend(Backend):
    flag_names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ONEDNN_MAX_CPU_ISA")

    def memory(self) -> int | None:
        return resident_bytes()
