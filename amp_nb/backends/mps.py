"""Apple GPUs."""

import time

import torch

from amp_nb.backends.base import Backend
from amp_nb.spec.runtime import Runtime


def from_macos(has_macos_14: bool) -> Runtime:
    return Runtime(
        device="mps", device_name="Apple GPU", native=("bf16", "fp16") if has_macos_14 else ("fp16",)
    )


def count() -> int:
    return int(torch.backends.mps.is_available())


def describe(index: int | None) -> Runtime:
    return from_macos(torch.backends.mps.is_macos_or_newer(14, 0))


class MpsBackend(Backend):
    """Waits for the GPU before it reads the clock or a value.

    The ways around waiting are unsafe on MPS. `Event.elapsed_time` can raise or hang (pytorch 196395), and a
    copy with `non_blocking=True` can read memory that has been freed (pytorch 139550, 189690).
    """

    flag_names = ("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH")
    asynchronous = True

    def mark(self) -> float:
        self.synchronize()
        return time.perf_counter()

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def random_state(self) -> torch.Tensor:
        return torch.mps.get_rng_state()

    def set_random_state(self, state: torch.Tensor) -> None:
        torch.mps.set_rng_state(state)

    def memory(self) -> int:
        # MPS keeps no high-water mark, but the driver's pool only grows until it is emptied.
        return torch.mps.driver_allocated_memory()

    def memory_capacity(self) -> int:
        return torch.mps.recommended_max_memory()

    def release_cached_memory(self) -> None:
        torch.mps.empty_cache()
