"""Apple GPUs."""

from typing import Any

import torch

from amp_nb.backends.cuda import EventBackend
from amp_nb.spec.runtime import Runtime


def from_macos(has_macos_14: bool) -> Runtime:
    return Runtime(
        device="mps", device_name="Apple GPU", native=("bf16", "fp16") if has_macos_14 else ("fp16",)
    )


def count() -> int:
    return int(torch.backends.mps.is_available())


def describe(index: int | None) -> Runtime:
    return from_macos(torch.backends.mps.is_macos_or_newer(14, 0))


class MpsBackend(EventBackend):
    flag_names = ("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH")

    def new_event(self) -> Any:
        return torch.mps.event.Event(enable_timing=True)

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def random_state(self) -> Any:
        return torch.mps.get_rng_state()

    def set_random_state(self, state: Any) -> None:
        torch.mps.set_rng_state(state)

    def memory(self) -> int | None:
        # MPS keeps no high-water mark, but the driver's pool only grows until it is emptied.
        return torch.mps.driver_allocated_memory()
