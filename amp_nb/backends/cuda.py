"""NVIDIA and AMD GPUs.

CUDA reads its environment flags once, when it starts, and a process that has started it cannot fork workers
that use it. So nothing here starts CUDA before the user's code does, unless there is no other way to know the GPU.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from amp_nb.backends import nvml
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
# The least capability with Tensor Cores for each. torch.cuda.is_bf16_supported() counts emulation, as on a T4.
TENSOR_CORES_FROM = {"bf16": (8, 0), "fp16": (7, 0)}
# The TU116 and TU117 chips report a T4's capability and have no Tensor Cores: GTX 16xx, MX450/550, T400 to T2000.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX 16\d\d|MX ?[45]50|\bT\d{3,4}\b")

Mark = dict[int, torch.cuda.Event]  # by device index, since CUDA cannot compare the events of two devices


def from_properties(name: str, capability: tuple[int, int], rocm: bool = False) -> Runtime:
    native = tuple(each for each, least in TENSOR_CORES_FROM.items() if rocm or capability >= least)
    if capability == (7, 5) and _TURING_WITHOUT_TENSOR_CORES.search(name):
        native = ()
    emulated = tuple(each for each in TENSOR_CORES_FROM if each not in native)
    return Runtime(
        device="cuda", device_name=name, native=native, emulated=emulated, capability=capability, rocm=rocm
    )


def _gpus_before_start() -> tuple[nvml.Gpu, ...]:
    """The GPUs by the driver's account. Empty once CUDA has started, and where only CUDA can tell."""
    if torch.version.cuda is None or torch.cuda.is_initialized():
        return ()
    driver = nvml.driver()
    # An older driver still lists its GPUs, though this torch may be unable to use them.
    return driver.gpus if driver and driver.cuda_major >= int(torch.version.cuda.split(".")[0]) else ()


def count() -> int:
    # device_count() asks NVML and follows CUDA_VISIBLE_DEVICES, while is_available() starts the driver.
    return torch.cuda.device_count() if _gpus_before_start() or torch.cuda.is_available() else 0


def describe(index: int | None) -> Runtime:
    kinds = set(_gpus_before_start())
    if len(kinds) == 1:  # NVML and CUDA number GPUs differently, which matters only if they are not alike
        gpu = kinds.pop()
        return from_properties(gpu.name, gpu.capability)
    name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    return from_properties(name, capability, rocm=torch.version.hip is not None)


class CudaBackend(Backend):
    """Times with CUDA events, so that no step waits for the GPU."""

    flag_names = (*READ_AT_START, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
    asynchronous = True
    keeps_peak = True

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._with_weights: list[int] = []
        self._timed: list[int] = []  # only grows, so that any two marks have a device in common

    def follow(self, devices: Iterable[torch.device]) -> None:
        """Time and measure on these devices from now on: a model of the run has its weights there."""
        self._with_weights = sorted({*self._with_weights, *(d.index for d in devices if d.type == "cuda")})
        self._timed = sorted({*self._timed, *self._with_weights})

    def _in_use(self) -> list[int]:
        if not torch.cuda.is_initialized():
            return []
        index = self.runtime.device_index
        return self._with_weights or [torch.cuda.current_device() if index is None else index]

    def check_env(self, env: Mapping[str, str]) -> None:
        for name in READ_AT_START:
            if name in env and env[name] != os.environ.get(name) and torch.cuda.is_initialized():
                raise AmpError(
                    f"CUDA has started and reads {name} only once. Restart the kernel, and put "
                    f"%env {name}={env[name]} in the first cell."
                )

    def flags(self) -> dict[str, str]:
        return {**super().flags(), "cudnn.benchmark": str(torch.backends.cudnn.benchmark)}

    def mark(self) -> Mark | None:
        if self.busy_capturing():
            return None
        if not self._timed:
            torch.cuda.init()  # a model is running by now
            self._timed = self._in_use()
        return _recorded_on(self._timed)

    def reached(self, mark: Mark) -> bool:
        return all(event.query() for event in mark.values())

    def seconds_between(self, earlier: Mark, later: Mark) -> float:
        return max(event.elapsed_time(later[index]) for index, event in earlier.items()) / 1000

    def busy_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        for index in {*self._timed, *self._in_use()}:
            torch.cuda.synchronize(index)

    def read(self, scalars: Sequence[torch.Tensor]) -> Reading:
        """One copy to the host for each device that holds some of the values."""
        groups: dict[torch.device, list[torch.Tensor]] = {}
        devices = [scalar.device for scalar in scalars]
        for device, scalar in zip(devices, scalars, strict=True):
            groups.setdefault(device, []).append(scalar.reshape(()) if scalar.dim() else scalar)
        on_host = {
            device: torch.stack(group).float().to("cpu", non_blocking=device.type == "cuda")
            for device, group in groups.items()
        }
        copied = _recorded_on(device.index for device in groups if device.type == "cuda")

        def reading(wait: bool) -> list[float] | None:
            if wait:
                for event in copied.values():
                    event.synchronize()
            elif not self.reached(copied):
                return None
            values = {device: iter(stacked.tolist()) for device, stacked in on_host.items()}
            return [next(values[device]) for device in devices]

        return reading

    def random_state(self) -> list[torch.Tensor]:
        return torch.cuda.get_rng_state_all()

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        for index, earlier in enumerate(state):
            # Only if it moved: setting it also reseeds the dropout of cuDNN's recurrent layers.
            if not torch.equal(torch.cuda.get_rng_state(index), earlier):
                torch.cuda.set_rng_state(earlier, index)

    def reset_peak_memory(self) -> None:
        # On every GPU, since the run has not yet seen where its models are.
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            torch.cuda.reset_peak_memory_stats(index)

    def memory(self) -> int:
        return sum(map(torch.cuda.max_memory_allocated, self._in_use()))

    def memory_now(self) -> int:
        return sum(map(torch.cuda.memory_allocated, self._in_use()))

    def memory_capacity(self) -> int | None:
        return sum(map(_capacity, self._in_use())) or None

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()


def _capacity(index: int) -> int:
    free, total = torch.cuda.mem_get_info(index)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free + torch.cuda.memory_reserved(index), allowed)


def _recorded_on(indices: Iterable[int]) -> Mark:
    events = {index: torch.cuda.Event(enable_timing=True) for index in indices}
    for index, event in events.items():
        event.record(torch.cuda.current_stream(index))
    return events


def is_device_assert(error: BaseException) -> bool:
    """A failed check inside a kernel ends CUDA for the process, and every later call raises this again."""
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)
