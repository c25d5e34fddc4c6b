"""Tells training that is blowing up, and would in fp32 too, from a layer that has outgrown fp16."""

import math

from torch import Tensor

from amp_nb.compat.autograd import BackwardCall

GROWTH = 30.0  # times the first loss


class Divergence:
    """Keeps the first loss and the latest two. They are read only once something has gone wrong."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._first: Tensor | float | None = None
        self._earlier: Tensor | float | None = None
        self._latest: Tensor | float | None = None

    def note(self, call: BackwardCall) -> None:
        loss: Tensor | float | None = call.loss_value
        if loss is None:
            output = call.outputs[0]
            loss = output.detach() if type(output) is Tensor and output.numel() == 1 else None
        self._earlier, self._latest = self._latest, loss
        if self._first is None:
            self._first = loss

    def is_under_way(self) -> bool:
        if self._first is None:
            return False
        limit = GROWTH * max(abs(float(self._first)), 1.0)
        # The latest loss may be huge because of one odd batch, so the one before it has to be large too.
        recent = [abs(float(each)) for each in (self._earlier, self._latest) if each is not None]
        finite = [each for each in recent if math.isfinite(each)]
        return bool(finite) and min(finite) > limit
