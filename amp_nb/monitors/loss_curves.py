"""The losses of a loop: one curve for each optimizer, so that folds, trials and a GAN's two sides stay apart."""

import math
import statistics
import weakref
from collections import deque
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from amp_nb.core.context import Context
from amp_nb.core.late_reads import LateReads
from amp_nb.monitors.series import Series

MAX_CURVES = 12
MAX_RECENT = 20
Loss = torch.Tensor | float


class Curve:
    def __init__(self, model: str = "") -> None:
        self.model = model  # the variable that holds it
        self.series = Series()
        self.recent: deque[float] = deque(maxlen=MAX_RECENT)
        self.count = 0
        self.is_repeated = False  # whether one optimizer has made several of its steps

    def add(self, step: int, loss: float) -> None:
        self.series.add(step, loss)
        self.recent.append(loss)
        self.count += 1

    def recent_mean(self) -> float:
        """Over the last quarter of a short run. A last loss that is not finite is shown as it is."""
        values = list(self.recent)[-math.ceil(self.count / 4) :]
        if not math.isfinite(values[-1]):
            return values[-1]
        return statistics.mean(filter(math.isfinite, values))


# A step, the loss of each of its backward passes, the optimizer's curve, and the main curve if it counts there.
Unread = tuple[int, list[Loss], Curve | None, Curve | None]


class LossCurves:
    def __init__(self, run: Context) -> None:
        self._run = run
        self.main = Curve()  # the first loss of each step, whichever optimizer it was for
        self._curves: list[Curve] = []
        self._left_out = 0
        # By the id of an optimizer's first weight, to which a weak reference would break torch's swap_tensors.
        self._owners: dict[int, tuple[weakref.ref[Optimizer], Curve]] = {}
        self.unread: list[Unread] = []
        self._reads = LateReads(run)

    def start_again(self) -> None:
        """The loop has turned out to be of another kind, whose steps are numbered afresh."""
        self.main = Curve()
        self.unread.clear()

    def curve_of(self, optimizer: Optimizer, weight: object, new_model: bool) -> Curve:
        """A new optimizer starts a new curve, unless the loop makes one for the same model in every step."""
        known_optimizer, curve = self._owners.get(id(weight), (None, None))
        if known_optimizer is not None and curve is not None and known_optimizer() is optimizer:
            curve.is_repeated = True
            return curve
        if curve is None or curve.is_repeated or new_model:
            curve = Curve(self._model_holding(weight))
            self._curves.append(curve)
        if len(self._curves) > MAX_CURVES:
            del self._curves[0]
            self._left_out += 1
            self._owners = {key: each for key, each in self._owners.items() if each[0]() is not None}
        self._owners[id(weight)] = weakref.ref(optimizer), curve
        return curve

    def _model_holding(self, weight: object) -> str:
        if self._left_out:
            return ""
        for module in self._run.models.with_weights():
            if any(each is weight for each in module.parameters()):
                return self._run.models.place(module).variable
        return ""

    def collect(self, wait: bool) -> None:
        if self.unread:
            unread, self.unread = self.unread, []
            tensors = [part for each in unread for part in each[1] if not isinstance(part, float)]
            self._reads.start(tensors, partial(self._arrived, unread))
        self._reads.collect(wait)

    def _arrived(self, unread: list[Unread], values: list[float]) -> None:
        arrived = iter(values)
        for step, parts, curve, main in unread:
            loss = 0.0
            for part in parts:
                loss += part if isinstance(part, float) else next(arrived)
            if curve is not None:
                curve.add(step, loss)
            if main is self.main:
                self.main.add(step, loss)
                self._run.events.loss(step, loss)

    def fields(self) -> dict[str, Any]:
        """The Report's fields. The separate curves and their recent means go into its details."""
        curves = [curve for curve in self._curves if curve.count]
        if len(curves) > 1:
            self._run.details["loss_curves"] = [
                {"label": label, "recent": curve.recent_mean(), "points": [*map(list, curve.series.points())]}
                for label, curve in zip(self._labels(curves), curves, strict=True)
            ]
        if self.main.count:
            self._run.details["recent_loss"] = self.main.recent_mean()
        last = self.main.series.last
        return {"loss": last[1] if last else None, "losses": self.main.series.points()}

    def _labels(self, curves: list[Curve]) -> list[str]:
        models = [each.model for each in curves]
        if all(models) and len(set(models)) == len(models):
            return [f"{model} loss" for model in models]
        return [f"loss {self._left_out + number}" for number in range(1, len(curves) + 1)]
