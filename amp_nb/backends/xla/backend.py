"""Starts torch_xla in the one order that works, and reads from it without adding a graph."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType

import torch

from amp_nb.backends import cpu
from amp_nb.backends.base import Backend, Reading
from amp_nb.backends.xla import flags, install
from amp_nb.backends.xla.hardware import find_tpu
from amp_nb.compat.autograd import next_node_number
from amp_nb.spec.environment import XLA_AT_IMPORT, XLA_AT_START, XLA_FLAGS
from amp_nb.spec.errors import AmpError
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime

LATE_START = (
    "A backward pass ran before XLA started, so torch fails every backward pass on XLA in this kernel, "
    "except under %%amp. To train without it, restart the kernel and call amp_nb.device() first."
)


def _import_api() -> ModuleType:
    from amp_nb.backends.xla import torch_xla_api  # imports torch_xla

    return torch_xla_api


def _started() -> ModuleType | None:
    return _import_api() if sys.modules.get("torch_xla") and _import_api().is_started() else None


def _hardware() -> str:
    """What XLA runs on, or would if it started now."""
    if xla := _started():
        return xla.hardware()
    return os.environ.get("PJRT_DEVICE") or ("TPU" if find_tpu() else "CPU")


def describe() -> Runtime:
    hardware, tpu, xla = _hardware(), find_tpu(), _started()
    if hardware == "CPU":
        asked = os.environ.get("CPU_NUM_DEVICES", "")
        name, count = "XLA:CPU", int(asked) if asked.isdecimal() else 1
    else:
        name, count = (tpu.name, tpu.devices) if tpu and hardware == "TPU" else (hardware, 1)
    native = hardware != "CPU" or "bf16" in cpu.describe().native
    return Runtime(
        device="xla",
        device_name=name,
        native=("bf16",) if native else (),
        emulated=() if native else ("bf16",),
        device_count=xla.device_count() if xla else count,
    )


class XlaBackend(Backend):
    flag_names = XLA_FLAGS
    asynchronous = True

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._devices = 1
        self._earlier_peak = 0

    def check_env(self, env: Mapping[str, str]) -> None:
        flags.check(env)

    def prepare(self, request: Request) -> None:
        if request.strategy != "ddp":
            raise AmpError(
                f"On XLA, --nproc shards the batch in this process, and {request.strategy} does not apply. "
                "Leave out --strategy."
            )
        if request.nproc > 1 and self.runtime.device_index:
            raise AmpError("--nproc uses every XLA device. Write --device xla, with no number.")
        if _started():
            flags.check_bf16_flags(dict(request.env))
        self._devices = request.nproc

    def start(self) -> None:
        xla = _started() or self._start_runtime()
        os.environ.setdefault("PJRT_DEVICE", xla.hardware())
        self.keeps_peak = xla.hardware() != "CPU"
        if not xla.is_in_use():
            self._ask_for_op_names()
        if self._devices > 1:
            self._spread(xla)

    def _start_runtime(self) -> ModuleType:
        hardware, versions = _hardware(), self.runtime.versions
        if hardware in ("CUDA", "GPU"):
            raise AmpError(f"torch_xla has dropped PJRT_DEVICE={hardware}. Unset it, and use --device cuda.")
        if problem := install.problem(versions, hardware == "TPU"):
            raise AmpError(problem)
        os.environ["PJRT_DEVICE"] = hardware
        if hardware == "CPU" and self._devices > 1:
            os.environ.setdefault("CPU_NUM_DEVICES", str(self._devices))
        before_import = {name: os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")}
        try:
            xla = _import_api()
        except (ImportError, OSError) as error:
            raise AmpError(install.import_failure(error, versions, hardware == "TPU")) from None
        self._ask_for_op_names()
        try:
            xla.start()
        except RuntimeError as error:
            raise AmpError(
                f"XLA could not start on {hardware} ({str(error).strip()[:200]}). "
                "Close any other process that holds the device and restart the kernel, or add --device cpu."
            ) from None
        flags.as_read.update(before_import)  # the import adds to them
        flags.note_read(XLA_AT_IMPORT + XLA_AT_START)
        return xla

    def _ask_for_op_names(self) -> None:
        # After the import, which would take it as an order to record a Python stack for every op.
        os.environ.setdefault("XLA_HLO_DEBUG", "1")

    def _spread(self, xla: ModuleType) -> None:
        wanted, present = self._devices, xla.device_count()
        restart = (
            f"Restart the kernel, and put %amp --device xla --nproc {wanted} before the first use of XLA."
        )
        if wanted != present and xla.hardware() != "CPU":
            cure = f"Write --nproc {present}." if present > 1 else "Leave out --nproc."
            raise AmpError(f"--nproc on XLA uses all of its devices, and this runtime has {present}. {cure}")
        if wanted != present:
            raise AmpError(f"XLA:CPU has started with CPU_NUM_DEVICES={present}, not {wanted}. {restart}")
        if not xla.is_spmd():
            if xla.is_in_use():
                raise AmpError(f"--nproc on XLA needs SPMD, which cannot be switched on this late. {restart}")
            xla.use_spmd()
            flags.as_read["XLA_USE_SPMD"] = "1"

    def is_spmd(self) -> bool:
        return _import_api().is_spmd()

    def torch_device(self) -> torch.device:
        xla = _import_api()
        # Asking rules out SPMD, so only where a backward pass may have run.
        may_be_late = next_node_number() > 0 and torch.autograd.is_multithreading_enabled()
        if may_be_late and not xla.backward_works():
            warnings.warn(LATE_START, stacklevel=3)
        index = self.runtime.device_index
        return torch.device("xla", xla.default_index() if index is None else index)

    def flags(self) -> dict[str, str]:
        shown = super().flags() | {name: value for name, value in flags.as_read.items() if value}
        if xla := _started():
            return shown | {
                "PJRT_DEVICE": xla.hardware(),
                "matmul precision": xla.matmul_precision(),
            }
        problem = install.problem(self.runtime.versions, _hardware() == "TPU")
        return shown | ({"problem": problem} if problem else {})

    def random_state(self) -> int:
        return _import_api().seed()

    def set_random_state(self, state: int) -> None:
        # Only if it moved: setting it in mid-step also changes the seeds of all later steps.
        if state != self.random_state():
            _import_api().set_seed(state)

    def synchronize(self) -> None:
        _import_api().wait()

    def read(self, scalars: Sequence[torch.Tensor]) -> Reading:
        xla = _import_api()
        is_fresh = True

        def reading(wait: bool) -> list[float] | None:
            nonlocal is_fresh
            # The newest value is still being computed, and the next tick comes soon enough.
            early, is_fresh = is_fresh or bool(xla.pending(scalars)), False
            return None if early and not wait else xla.to_floats(scalars)

        return reading

    def reset_peak_memory(self) -> None:
        self._earlier_peak = _import_api().memory_info().get("peak_bytes_used", 0)

    def memory(self) -> int | None:
        """A TPU's peak cannot be reset, so it is known to be this run's only once the run has raised it."""
        if not self.keeps_peak:
            return cpu.resident_bytes()
        peak = _import_api().memory_info().get("peak_bytes_used", 0)
        return peak if peak > self._earlier_peak else None

    def memory_now(self) -> int | None:
        return _import_api().memory_info().get("bytes_used") if self.keeps_peak else self.memory()

    def memory_capacity(self) -> int | None:
        return _import_api().memory_info().get("bytes_limit") if self.keeps_peak else None
