"""The state of every random number generator that a training loop draws from."""

import pickle
import random
import sys
from dataclasses import dataclass
from enum import IntEnum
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


class Draws(IntEnum):
    """From the global generators. NumPy's is saved only where needed, as that takes ten times as long as the rest."""

    NONE = 0
    SOME = 1
    ALSO_FROM_NUMPY = 2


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

    def draws_since(self, backend: Backend) -> Draws:
        now = RandomState.capture(backend, with_numpy=self.numpy is not None)
        if pickle.dumps(self.numpy) != pickle.dumps(now.numpy):
            return Draws.ALSO_FROM_NUMPY
        before, after = (list(tensors_in([each.cpu, each.device])) for each in (self, now))
        is_same = self.python == now.python and all(map(torch.equal, before, after))
        return Draws.NONE if is_same else Draws.SOME

    def restore(self, backend: Backend) -> None:
        random.setstate(self.python)
        if self.numpy is not None:
            __import__("numpy").random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        backend.set_random_state(self.device)
