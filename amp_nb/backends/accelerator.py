"""TorchTPU, Intel XPU and Habana HPU, through `torch.accelerator` and each device's own autocast."""

import time

import torch

from amp_nb.backends.base import Backend
from amp_nb.spec.runtime import Runtime

NAMES = {"tpu": "TPU", "xpu": "Intel XPU", "hpu": "Habana HPU"}


def present() -> dict[str, int]:
    """The kind of accelerator that torch has registered, with its count, if it is one of these."""
    device = torch.accelerator.current_accelerator()
    if device is None or device.type not in NAMES or not torch.accelerator.is_available():
        return {}
    return {device.type: torch.accelerator.device_count()}


def describe(kind: str, index: int | None) -> Runtime:
    if kind != "xpu":
        # Not from TorchTPU's list of autocast dtypes, which names nearly all whatever the chip has.
        return Runtime(device=kind, device_name=NAMES[kind], native=("bf16",))
    has_bf16 = torch.xpu.is_bf16_supported(including_emulation=False)
    return Runtime(
        device=kind,
        device_name=torch.xpu.get_device_name(index),
        native=("bf16", "fp16") if has_bf16 else ("fp16",),
        emulated=() if has_bf16 else ("bf16",),
    )


class AcceleratorBackend(Backend):
    """Waits for the device at each step, since not all of these have events that keep time."""

    flag_names = ("PT_HPU_LAZY_MODE", "ZE_AFFINITY_MASK", "LIBTPU_INIT_ARGS")
    asynchronous = True

    def mark(self) -> float:
        self.synchronize()
        return time.perf_counter()

    def random_state(self) -> torch.Tensor | None:
        if self.runtime.device == "tpu" and hasattr(torch.accelerator, "random"):
            return torch.accelerator.random.get_rng_state()  # TorchTPU's own raises once torch has this one
        module = torch.get_device_module(self.runtime.device)
        return module.get_rng_state() if hasattr(module, "get_rng_state") else None

    def set_random_state(self, state: torch.Tensor | None) -> None:
        if state is not None:
            torch.get_device_module(self.runtime.device).set_rng_state(state)

    def synchronize(self) -> None:
        # TorchTPU's own torch.tpu.synchronize() raises.
        torch.accelerator.synchronize(self.runtime.device_index)
