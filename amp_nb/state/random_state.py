"""The state of every random number generator that a training loop draws from."""

import random
import sys
from dataclasses import dataclass
from typing import Any

import torch

from amp_nb.backends.base import Backend


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any  # None until NumPy is imported
    cpu: torch.Tensor
    device: Any

    @classmethod
    def capture(cls, backend: Backend) -> "RandomState":
        numpy = sys.modules.get("numpy")
        return cls(
            random.getstate(),
            numpy and numpy.random.get_state(),
            torch.get_rng_state(),
            backend.random_state(),
        )

    def restore(self, backend: Backend) -> None:
        random.setstate(self.python)
        if self.numpy is not None:
            __import__("numpy").random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        backend.set_random_state(self.device)
