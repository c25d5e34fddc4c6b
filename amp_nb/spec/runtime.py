"""What the machine is."""

from collections.abc import Mapping
from dataclasses import dataclass, field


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

    def support(self, precision: str) -> str:
        """How this device runs a plain precision: native, emulated or unavailable."""
        if precision == "fp64":
            return "unavailable" if self.device in ("xla", "tpu", "mps", "hpu") else "native"
        if precision == "fp32" or precision in self.native:
            return "native"
        return "emulated" if precision in self.emulated else "unavailable"
