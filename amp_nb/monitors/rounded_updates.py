"""Says when an optimizer steps 16-bit weights that have no fp32 copy, and that costs the training."""

from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase, StepKind
from amp_nb.core.late_reads import LateReads
from amp_nb.state.containers import HALVES, short_name
from amp_nb.state.optimizer_state import weights_of
from amp_nb.state.weight_sample import Change, WeightSample, can_sample, has_dense_gradient

CODE = "updates-rounded"
SAMPLED_STEPS = (10, 100, 1000)  # the later ones overrule a rate that was still warming up
LEAST_CHANGED = 0.25


class RoundedUpdates(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._dtype: torch.dtype | None = None
        self._sample: WeightSample | None = None
        self._reads = LateReads(run)
        run.events.update.listen(self._update, Phase.SAVE)  # before fp16 weights are widened for the step
        run.events.update_done.listen(self._first_update_done)

    def _first_update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        """By now the run has either taken over the updates of 16-bit weights, or left them as they are."""
        run = self.run
        if skipped:
            return
        run.events.update_done.discard(self._first_update_done)
        stepped = {each.dtype for each in weights_of(optimizer) if each.grad is not None}
        if torch.float16 in stepped and not (run.plan.casts_weights or run.keeps_small_updates):
            run.steps_fp16_weights = True
            run.findings.warn(
                "fp16-weights",
                "The weights are stored in fp16, as a checkpoint may load them. An optimizer loses small "
                f"updates there, and Adam gives NaN. {self._cure()}.",
            )

    def _cure(self) -> str:
        if self.run.plan.request.heal:
            return "Call .float() on the model"
        return "Call .float() on the model, or leave out --no-heal"

    def _update(self, optimizer: Optimizer) -> None:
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
            self._dtype = next((each.dtype for each in weights if can_sample(each)), None)
        elif not (self._sample or run.skip_update or run.keeps_small_updates or run.backend.busy_capturing()):
            self._start_sample(weights)
        if self._dtype is None or run.keeps_small_updates or run.steps >= SAMPLED_STEPS[-1] - 1:
            run.events.update.discard(self._update)

    def _start_sample(self, weights: list[nn.Parameter]) -> None:
        with self.run.working():
            self._sample = WeightSample(filter(has_dense_gradient, weights))
        if self._sample:
            self.run.untimed = True
            self.run.events.step.listen(self._step)

    def _step(self, kind: StepKind, count: int) -> None:
        run = self.run
        sample, self._sample = self._sample, None
        run.events.step.discard(self._step)
        if not sample:
            return
        with run.working():
            weights = (each for model in run.models.with_weights() for each in model.parameters())
            self._reads.start(sample.change(weights), partial(self._judge, count))
        self._reads.collect()
        if self._reads:
            run.events.tick.listen(self._reads.collect)

    def _judge(self, step: int, values: list[float]) -> None:
        run, change = self.run, Change.from_read(values)
        changed, due = change.changed, change.with_gradient
        run.findings.withdraw(CODE)
        # When none changed at all, WeightUpdates reports it, and it knows more causes.
        if self._dtype is not None and 0 < changed < LEAST_CHANGED * due:
            name = short_name(self._dtype)
            cure = f"Use {name}, which keeps them in fp32" if run.plan.casts_weights else self._cure()
            run.findings.note(
                CODE,
                f"Step {step} changed only {changed / due:.0%} of the sampled weights. The other updates are too "
                f"small for {name} weights, so the model learns more slowly. {cure}.",
            )

    def restore(self) -> None:
        self._sample = None

    def conclude(self, error: BaseException | None) -> None:
        if error is None:
            self._reads.collect(wait=True)
