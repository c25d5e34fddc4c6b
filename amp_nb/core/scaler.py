"""What backward passes and optimizer steps ask of a loss scaler. This one scales nothing."""

from typing import Any

from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, Engine
from amp_nb.core.context import Part
from amp_nb.spec.loss_scale import LossScale


class Scaler(Part):
    """The scaler of every run that needs none. `precision.scaling.LossScaler` is the one that scales."""

    def current(self) -> LossScale | None:
        """The scale, once every backward pass so far has been taken into account."""
        return None

    def load(self, scale: LossScale) -> None:
        """Go on from a saved scale."""

    def backward(self, call: BackwardCall, engine: Engine) -> Any:
        __tracebackhide__ = True
        return call.run(engine)

    def join(self, call: BackwardCall) -> None:
        """A backward pass starts inside another, as it does in a re-entrant checkpoint."""

    def spoiled(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's gradients overflowed, so that its step must be skipped."""
        return False

    def worth_repeating(self, optimizer: Optimizer) -> bool:
        """Whether they overflowed and the scale has since been lowered."""
        return False
