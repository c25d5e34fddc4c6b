"""NVIDIA and AMD GPUs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from amp_nb.backends.base import Backend, Reading
from amp_nb.spec.errors import AmpError
from amp_nb.spec.runtime import Runtime

READ_AT_START = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
    "NVIDIA_TF32_OVERRIDE",
)


def from_properties(name: str, capability: tuple[int, int], rocm: bool = False) -> Runtime:
    # Not torch.cuda.is_bf16_supported(), which counts emulation and so says yes on a T4.
    needs = {"bf16": (8, 0), "fp16": (7, 0)}
    native = tuple(precision for precision, least in needs.items() if rocm or capability >= least)
    emulated = tuple(precision for precision in needs if precision not in native)
    return Runtime(device="cuda", device_name=name, native=native, emulated=emulated, capability=capability)


def count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def describe(index: int | None) -> Runtime:
    name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    return from_properties(name, capability, rocm=torch.version.hip is not None)


class EventBackend(Backend):
    """A device that runs behind the host, timed by its own events so that no step waits for it."""

    asynchronous = True

    def new_event(self) -> Any:
        raise NotImplementedError

    def mark(self) -> Any:
        if self.busy_capturing():
            return None
        event = self.new_event()
        event.record()
        return event

    def reached(self, mark: Any) -> bool:
        return mark.query()

    def seconds_between(self, earlier: Any, later: Any) -> float:
        return earlier.elapsed_time(later) / 1000

    def read(self, scalars: Sequence[torch.Tensor]) -> Reading:
        device = self.torch_device()
        if {(each.device, each.dim()) for each in scalars} != {(scalars[0].device, 0)}:
            scalars = [each.to(device, non_blocking=True).reshape(()) for each in scalars]
        stacked = torch.stack(list(scalars)).to(device, torch.float32, non_blocking=True)
        on_host = stacked.to("cpu", non_blocking=True)
        copied = self.mark()

        def reading(wait: bool) -> list[float] | None:
            if wait:
                copied.synchronize()
            return on_host.tolist() if wait or copied.query() else None

        return reading


class CudaBackend(EventBackend):
    flag_names = (*READ_AT_START, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")

    def check_env(self, env: Mapping[str, str]) -> None:
        for name in READ_AT_START:
            if name in env and env[name] != os.environ.get(name) and torch.cuda.is_initialized():
                raise AmpError(
                    f"CUDA has started and reads {name} only once. Restart the kernel, and put "
                    f"%env {name}={env[name]} in the first cell."
                )

    def flags(self) -> dict[str, str]:
        return {**super().flags(), "cudnn.benchmark": str(torch.backends.cudnn.benchmark)}

    def new_event(self) -> Any:
        return torch.cuda.Event(enable_timing=True)

    def mark(self) -> Any:
        if self.runtime.device_index is None:
            return super().mark()
        with torch.cuda.device(self.runtime.device_index):
            return super().mark()

    def busy_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.runtime.device_index)

    def random_state(self) -> Any:
        return torch.cuda.get_rng_state_all()

    def set_random_state(self, state: Any) -> None:
        for index, earlier in enumerate(state):
            # Only if it moved: setting it also reseeds the dropout of cuDNN's recurrent layers.
            if not torch.equal(torch.cuda.get_rng_state(index), earlier):
                torch.cuda.set_rng_state(earlier, index)

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.runtime.device_index)

    def memory(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.runtime.device_index)
