"""What a run needs from its device. The defaults suit one that finishes each op before returning."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime

# Returns the values once they have arrived, else None. Given True, it waits for them.
Reading = Callable[[bool], list[float] | None]


class Backend:
    flag_names: tuple[str, ...] = ()  # the environment flags that %amp info shows
    asynchronous = False  # whether reading a value makes the host wait for the device
    keeps_peak = False  # whether `memory` is a high-water mark; if not, reports do not call it a peak

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def check_env(self, env: Mapping[str, str]) -> None:
        """Raise AmpError for a flag that is read once and has been read already."""

    def prepare(self, request: Request) -> None:
        """Act on the options that have to come before `start`. Raise AmpError for those that cannot work."""

    def start(self) -> None:
        """Get the device ready for a run. `--env` has been applied."""

    def torch_device(self) -> torch.device:
        index = self.runtime.device_index
        return (
            torch.device(self.runtime.device) if index is None else torch.device(self.runtime.device, index)
        )

    def flags(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.flag_names if name in os.environ}

    def mark(self) -> Any:
        """The moment at which the device finishes the work queued so far; None if it cannot be taken."""
        return time.perf_counter()

    def reached(self, mark: Any) -> bool:
        return True

    def seconds_between(self, earlier: Any, later: Any) -> float:
        return later - earlier

    def busy_capturing(self) -> bool:
        """Whether work is being recorded for replay, when nothing may be read or timed."""
        return False

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def read(self, scalars: Sequence[torch.Tensor]) -> Reading:
        """Start fetching these values, without waiting where the device allows it."""
        values = [float(scalar.item()) for scalar in scalars]
        return lambda wait: values

    def random_state(self) -> Any:
        """The state of the device's own generators."""
        return None

    def set_random_state(self, state: Any) -> None:
        """Go back to what `random_state` gave."""

    def reset_peak_memory(self) -> None:
        """Start a new high-water mark."""

    def memory(self) -> int | None:
        """Bytes in use: with `keeps_peak` the most since `reset_peak_memory`, and otherwise now."""
        return None

    def memory_now(self) -> int | None:
        """Bytes in use at this moment."""
        return None if self.keeps_peak else self.memory()

    def memory_capacity(self) -> int | None:
        """The most that `memory` could reach: what this process holds, and what is still free."""
        return None

    def release_cached_memory(self) -> None:
        """Give the device back the memory that the allocator holds for later use."""
