"""What the machine is."""

from collections.abc import Mapping
from dataclasses import dataclass, field

FP8_CAPABILITY = (8, 9)


@dataclass(frozen=True)
class Runtime:
    """The host and one device on it. `amp_nb.detect()` builds it; tests build it by hand."""

    host: str = "terminal"  # colab, kaggle, jupyter or terminal
    device: str = "cpu"  # torch's name for the device type
    device_name: str = "CPU"
    native: tuple[str, ...] = ()  # of bf16 and fp16, those that the hardware has fast arithmetic for
    emulated: tuple[str, ...] = ()  # those that run without it
    device_count: int = 1
    device_index: int | None = None
    capability: tuple[int, int] | None = None  # CUDA's compute capability
    accelerator: str | None = None  # the best accelerator present, whether or not it is `device`
    versions: Mapping[str, str] = field(default_factory=dict)
    rocm: bool = False  # an AMD GPU, whose capability is not on NVIDIA's scale

    def support(self, precision: str) -> str:
        """How this device runs a plain precision: native, emulated or unavailable."""
        if precision == "fp64":
            return "unavailable" if self.device in ("xla", "tpu", "mps", "hpu") else "native"
        if precision == "fp8":
            is_nvidia = self.device == "cuda" and not self.rocm
            return "native" if is_nvidia and (self.capability or (0, 0)) >= FP8_CAPABILITY else "unavailable"
        if precision == "fp32" or precision in self.native:
            return "native"
        return "emulated" if precision in self.emulated else "unavailable"
