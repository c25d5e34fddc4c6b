"""What a model takes from one run to the next. It is kept here, by id, so that nothing is stored on the model."""

import weakref
from dataclasses import dataclass

from torch import nn

from amp_nb.spec.loss_scale import LossScale


@dataclass(frozen=True)
class Fp32Module:
    """A cure: this module no longer computes in 16 bits."""

    whole: bool  # True for --keep-fp32; False for --fp32-ops, which leaves its children in 16 bits
    dtype: str  # the 16-bit precision that needed it
    reason: str
    scaled: bool = False  # its products with frozen weights stay in fp16


@dataclass(frozen=True)
class Carried:
    scale: LossScale | None = None  # the loss scale that its last run ended with
    cures: tuple[Fp32Module, ...] = ()  # of this module itself, one for each precision
    protected: tuple[str, ...] = ()  # the paths of the modules in it that the rule has protected
    versions: int = -1  # the sum of its weights' version counters, as a run last saw it
    edition: int = 0  # how often they have changed between runs


CARRIED: dict[int, Carried] = {}
_NOTHING = Carried()


def carried_by(module: nn.Module) -> Carried:
    return CARRIED.get(id(module), _NOTHING)


def carry(module: nn.Module, carried: Carried) -> None:
    if id(module) not in CARRIED:
        weakref.finalize(module, CARRIED.pop, id(module), None)
    CARRIED[id(module)] = carried
