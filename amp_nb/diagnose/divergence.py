"""Tells training that blows up, as it would in any precision, from values that merely outgrow fp16."""

import math
import statistics

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from amp_nb.compat.modules import weights_in
from amp_nb.core.context import Context
from amp_nb.core.naming import number
from amp_nb.state.models import Model
from amp_nb.state.weight_sample import WeightSample

LOSS_GROWTH = 100.0  # proof by itself
WEIGHT_GROWTH, WITHIN_STEPS = 5.0, 100  # proof when it is this quick, and the loss has not fallen meanwhile


class Divergence:
    def __init__(self, run: Context) -> None:
        self._run = run
        self.first_loss = self.last_loss = math.nan  # of the finite ones
        self._first_step = 0
        self._weights: WeightSample | None = None
        self._has_new_model = True
        run.events.model.listen(self._new_model)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        self._has_new_model |= model.has_weights

    def saw(self, loss: float) -> None:
        """A finite loss."""
        self.last_loss = loss
        if self._has_new_model:
            self._has_new_model, self.first_loss, self._first_step = False, loss, self._run.steps
            with self._run.working():
                self._weights = WeightSample(self._trained_matrices())

    def _trained_matrices(self) -> list[Tensor]:
        weights = dict.fromkeys(x for model in self._run.models.with_weights() for x in weights_in(model))
        return [each for each in weights if each.requires_grad and not is_lazy(each) and each.ndim > 1]

    def evidence(self) -> str | None:
        """What shows that training diverged, as a sentence without its full stop. It may wait for the device."""
        first, last = self.first_loss, self.last_loss
        if abs(last) > LOSS_GROWTH * max(abs(first), 1):
            return f"The loss had already grown from {number(first)} to {number(last)}"
        if not self._weights or not last >= first or self._run.steps > self._first_step + WITHIN_STEPS:
            return None
        with self._run.working():
            growths = self._weights.growth(self._trained_matrices())
        growth = statistics.median([each for each in growths if math.isfinite(each)] or [1.0])
        if growth < WEIGHT_GROWTH:
            return None
        return f"The weights had grown to {number(growth)} times their size, and the loss had not fallen"
