"""The state of every random number generator that a training loop draws from."""

import pickle
import random
import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from amp_nb.backends.base import Backend
from amp_nb.state.containers import tensors_in


def generator_state(value: Any) -> Any:
    """None for anything but a random generator of torch's, NumPy's or Python's."""
    numpy, kind = sys.modules.get("numpy"), type(value)
    if issubclass(kind, torch.Generator) or (numpy and issubclass(kind, numpy.random.RandomState)):
        return value.get_state()
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.getstate()
    return value.bit_generator.state if numpy and issubclass(kind, numpy.random.Generator) else None


def set_generator_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any  # None until NumPy is imported
    cpu: torch.Tensor
    device: Any

    @classmethod
    def capture(cls, backend: Backend, with_numpy: bool = True) -> "RandomState":
        numpy = sys.modules.get("numpy") if with_numpy else None
        return cls(
            random.getstate(),
            numpy and numpy.random.get_state(),
            torch.get_rng_state(),
            backend.random_state(),
        )

    def without_unused_numpy(self) -> "RandomState":
        """NumPy's state is left out if nothing has drawn from it since, as it is ten times slower than the rest."""
        now = self.numpy and sys.modules["numpy"].random.get_state()
        return replace(self, numpy=None) if pickle.dumps(now) == pickle.dumps(self.numpy) else self

    def equals(self, other: "RandomState") -> bool:
        ours, theirs = (list(tensors_in([each.cpu, each.device])) for each in (self, other))
        same_numpy = self.numpy is None or pickle.dumps(self.numpy) == pickle.dumps(other.numpy)
        return same_numpy and self.python == other.python and all(map(torch.equal, ours, theirs))

    def restore(self, backend: Backend) -> None:
        random.setstate(self.python)
        if self.numpy is not None:
            __import__("numpy").random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        backend.set_random_state(self.device)
