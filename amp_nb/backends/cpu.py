"""The CPU."""

import contextlib
import ctypes
import platform
import sys
from functools import cache
from pathlib import Path

from amp_nb.backends.base import Backend
from amp_nb.compat.hardware import x86_native_precisions
from amp_nb.spec.runtime import Runtime

# Names in /proc/cpuinfo, on x86 and on Arm. f16c is absent because it only converts.
INSTRUCTIONS = {"bf16": {"avx512_bf16", "amx_bf16", "bf16", "svebf16"}, "fp16": {"avx512_fp16", "amx_fp16"}}
_STATUS = "/proc/self/status"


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


def _proc_bytes(file: str, field: str) -> int | None:
    """A size from one of Linux's lists in /proc; None where there is no such list or field."""
    try:
        with open(file, "rb", buffering=0) as lines:
            after = lines.read().partition(f"\n{field}:".encode())[2]
    except OSError:
        return None
    return int(after.split(None, 1)[0]) * 1024 if after else None


def resident_bytes() -> int | None:
    return _proc_bytes(_STATUS, "VmRSS")


def _free_bytes() -> int | None:
    """What the machine has free, or less under a limit on the process's address space."""
    free = _proc_bytes("/proc/meminfo", "MemAvailable")
    if free is None:
        return None
    import resource  # not on Windows

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return free
    return max(0, min(free, limit - (_proc_bytes(_STATUS, "VmSize") or 0)))


class CpuBackend(Backend):
    """Its memory is that of the whole process, which only Linux reports."""

    flag_names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ONEDNN_MAX_CPU_ISA")

    def reset_peak_memory(self) -> None:
        with contextlib.suppress(OSError):  # some sandboxes do not allow it
            Path("/proc/self/clear_refs").write_text("5")  # starts VmHWM again; see proc(5)
            self.keeps_peak = True

    def memory(self) -> int | None:
        return _proc_bytes(_STATUS, "VmHWM" if self.keeps_peak else "VmRSS")

    def memory_now(self) -> int | None:
        return resident_bytes()

    def memory_capacity(self) -> int | None:
        held, free = resident_bytes(), _free_bytes()
        return None if held is None or free is None else held + free

    def release_cached_memory(self) -> None:
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
