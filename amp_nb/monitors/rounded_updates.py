"""Says when an optimizer steps 16-bit weights that have no fp32 copy, and that costs the training."""

from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.backends.base import Reading
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase, StepKind
from amp_nb.state.containers import HALVES, short_name
from amp_nb.state.optimizer_state import weights_of

CODE = "updates-rounded"
SAMPLED_STEPS = (10, 100, 1000)  # the later ones overrule a rate that was still warming up
MAX_SAMPLED, MAX_VALUES = 8, 4096
LEAST_CHANGED = 0.25


def _some_values(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: max(tensor.numel() // MAX_VALUES, 1)]


class RoundedUpdates(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._dtype: torch.dtype | None = None
        self._before: list[tuple[Tensor, Tensor, Tensor]] = []
        self._reading: tuple[Reading, int] | None = None
        run.events.update.listen(self._update, Phase.SAVE)  # before fp16 weights are widened for the step

    def _update(self, optimizer: Any) -> None:
        run = self.run
        if self._dtype is not None and run.steps + 1 not in SAMPLED_STEPS:
            return
        weights = [
            each
            for model in run.models.with_weights()
            for each in model.parameters()
            if each.dtype in HALVES and each.grad is not None
        ]
        if self._dtype is None:
            self._first_update(optimizer, weights)
        elif weights and not (self._before or run.skip_update or run.backend.busy_capturing()):
            self._sample(weights)
        if self._dtype is None or run.steps >= SAMPLED_STEPS[-1] - 1:
            run.events.update.discard(self._update)

    def _first_update(self, optimizer: Any, weights: list[nn.Parameter]) -> None:
        run = self.run
        if weights and run.plan.device in ("cpu", "cuda"):  # a read would cost XLA a graph
            self._dtype = weights[0].dtype
        stepped = (each for each in weights_of(optimizer) if each.grad is not None)
        if not run.plan.casts_weights and any(each.dtype is torch.float16 for each in stepped):
            run.steps_fp16_weights = True
            run.findings.warn(
                "fp16-weights",
                "The weights are stored in fp16, as a checkpoint may load them. An optimizer loses small "
                "updates there, and Adam gives NaN. Call .float() on the model, or use fp16-master.",
            )

    def _sample(self, weights: list[Any]) -> None:
        dense = [each for each in weights if each.grad.layout is torch.strided]
        plain: list[Any] = [each for each in dense if type(each) is nn.Parameter]
        with self.run.working():
            for weight in plain[:: max(len(plain) // MAX_SAMPLED, 1)]:
                self._before.append((weight, _some_values(weight).clone(), _some_values(weight.grad) != 0))
        if self._before:
            self.run.untimed = True
            self.run.events.step.listen(self._step)

    def _step(self, kind: StepKind, count: int) -> None:
        run = self.run
        before, self._before = self._before, []
        run.events.step.discard(self._step)
        if not before:
            return
        with run.working():
            changed = [((_some_values(weight) != old) & due).sum() for weight, old, due in before]
            self._reading = run.backend.read([*changed, *(due.sum() for *_, due in before)]), count
        self._judge(wait=False)
        if self._reading:
            run.events.tick.listen(self._judge)

    def _judge(self, wait: bool = False) -> None:
        if self._reading is None or self._dtype is None or (counts := self._reading[0](wait)) is None:
            return
        run, step, self._reading = self.run, self._reading[1], None
        changed, due = sum(counts[: len(counts) // 2]), sum(counts[len(counts) // 2 :])
        run.findings.withdraw(CODE)
        if 0 < changed < LEAST_CHANGED * due:  # with none at all, WeightUpdates knows more causes
            name = short_name(self._dtype)
            cure = (
                f"Use {name}, which keeps them in fp32"
                if run.plan.casts_weights
                else "Call .float() on the model"
            )
            run.findings.note(
                CODE,
                f"Step {step} changed only {changed / due:.0%} of the sampled weights. The other updates are too "
                f"small for {name} weights, so the model learns more slowly. {cure}.",
            )

    def restore(self) -> None:
        self._before = []

    def conclude(self, error: BaseException | None) -> None:
        if error is None:
            self._judge(wait=True)
