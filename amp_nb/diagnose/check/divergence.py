"""Tells training that is blowing up, and would in fp32 too, from a layer that has outgrown fp16."""

import math
import weakref

from torch import Tensor, nn

from amp_nb.compat.autograd import BackwardCall

GROWTH = 30.0
Loss = Tensor | float


class Divergence:
    """Keeps the first loss and the latest two. They are read only once something has gone wrong."""

    def __init__(self) -> None:
        self._first: Loss | None = None
        self._recent: tuple[Loss, ...] = ()
        self._first_gains: weakref.WeakKeyDictionary[nn.Module, float] = weakref.WeakKeyDictionary()

    def forget_losses(self) -> None:
        self._first, self._recent = None, ()

    def note_loss(self, call: BackwardCall) -> None:
        loss: Loss | None = call.loss_value
        if loss is None and type(output := call.outputs[0]) is Tensor and output.numel() == 1:
            loss = output.detach()
        if loss is not None:
            self._recent = (*self._recent[-1:], loss)
            self._first = loss if self._first is None else self._first

    def note_gain(self, model: nn.Module, gain: float) -> None:
        """`gain` is the size of the model's fp32 output over that of its input."""
        self._first_gains.setdefault(model, gain)

    def is_under_way(self, model: nn.Module, gain: float) -> bool:
        recent = [loss for each in self._recent if math.isfinite(loss := abs(float(each)))]
        if self._first is None or not recent:
            return False
        first = abs(float(self._first))
        # One odd batch can make one loss huge, but not two in a row, and it does not change the model's gain.
        has_exploded = gain > GROWTH * self._first_gains.get(model, math.inf) and recent[-1] >= first
        return has_exploded or min(recent) > GROWTH * max(first, 1.0)
