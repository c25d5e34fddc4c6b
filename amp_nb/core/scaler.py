"""What backward passes and optimizer steps ask of a loss scaler. Those that a run uses are in `precision.scaling`."""

from typing import Any

from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, Engine
from amp_nb.core.context import Part
from amp_nb.spec.loss_scale import LossScale


class Scaler(Part):
    def current(self) -> LossScale | None:
        """The scale, once every backward pass so far has been taken into account."""
        return None

    def load(self, scale: LossScale) -> None:
        """Go on from a saved scale."""

    def backward(self, call: BackwardCall, engine: Engine) -> Any:
        return call.run(engine)

    def join(self, call: BackwardCall) -> None:
        """A backward pass starts inside another, as it does in a re-entrant checkpoint."""

    def must_skip(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's gradients overflowed. A fused one may be told to skip on the device instead."""
        return False

    def worth_repeating(self, optimizer: Optimizer) -> bool:
        """Whether they overflowed and the scale has since been lowered."""
        return False
