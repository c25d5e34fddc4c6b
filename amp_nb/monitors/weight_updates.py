"""Says when an optimizer's steps change no weight, or lose their updates to 16 bits. It looks at very few steps."""

from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_nb.core.context import Context, Part
from amp_nb.core.late_reads import LateReads
from amp_nb.precision.weights.small_updates import keeps_small_updates, least_rate, loses_updates
from amp_nb.spec.advice import wider_range
from amp_nb.state.containers import HALVES, short_name
from amp_nb.state.optimizer_state import weights_of
from amp_nb.state.weight_sample import WeightSample, can_sample

CODE = "weights-not-moving"
FIRST_LOOK, LATER_LOOKS = 10, 50  # the step of the first, and the steps between those that follow


def _rate_of(optimizer: Optimizer) -> float:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return max((each for each in rates if isinstance(each, int | float)), default=-1.0)


class WeightUpdates(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._updates, self._first_rate = 0, 0.0
        self._sample: WeightSample | None = None  # from before the first step
        self._reads = LateReads(run)
        run.events.weights_changing.listen(self._update)
        run.events.update_done.listen(self._first_update_done)

    def _has_fp32_copies(self) -> bool:
        """Such a copy moves where its 16-bit weight need not."""
        return self.run.plan.policy.has_master or keeps_small_updates(self.run)

    def _first_update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        """By now the run has either taken over the updates of 16-bit weights, or left them as they are."""
        run = self.run
        if skipped:
            return
        run.events.update_done.discard(self._first_update_done)
        is_fp16 = any(each.dtype is torch.float16 and each.grad is not None for each in weights_of(optimizer))
        if is_fp16 and not (run.plan.casts_weights or self._has_fp32_copies()):
            message = (
                "The weights are stored in fp16, where an optimizer loses small updates and Adam gives NaN."
            )
            run.findings.warn("fp16-weights", f"{message} {self._use_fp32_weights(torch.float16)}.")
        if isinstance(optimizer, torch.optim.LBFGS) and run.plan.autocast:
            run.findings.note(
                "lbfgs-in-16-bits",
                f"L-BFGS steers by small differences between losses and gradients, which {short_name(run.dtype)} "
                "rounds away, so it can stop early, far above fp32's loss. Check with %%amp compare, or use fp32.",
            )

    def _use_fp32_weights(self, dtype: torch.dtype) -> str:
        if self.run.plan.casts_weights:
            return f"Use {short_name(dtype)} with fp32 weights"
        return "Call .float() on the model" + (
            "" if self.run.plan.request.heal else ", or leave out --no-heal"
        )

    def _update(self, optimizer: Optimizer) -> None:
        run = self.run
        self._reads.collect()
        if run.backend.busy_capturing():
            return
        self._updates += 1
        if self._updates in (1, FIRST_LOOK) or self._updates % LATER_LOOKS == 0:
            with run.working():
                self._look(optimizer, [each for each in weights_of(optimizer) if each.grad is not None])

    def _look(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        rate = _rate_of(optimizer)
        if self._sample is None:
            self._sample, self._first_rate = WeightSample(weights), rate
        elif not weights:
            self._warn(
                "none of the optimizer's weights has a gradient. Build the optimizer from the model that is "
                "being trained, and call backward() after zero_grad() and before step()"
            )
        elif rate == self._first_rate == 0:
            self._warn("the learning rate is 0. Raise it")
        elif self._has_fp32_copies() or not (moved := self._sample.any_changed(weights)):
            self._stop()
        else:
            self.run.events.disturbed()
            self._note_rounding(optimizer, [x for x in weights if x.dtype in HALVES and can_sample(x)])
            gradients = WeightSample(weights).largest_gradients()
            self._reads.start([*moved, *gradients], partial(self._judge, len(moved), rate, weights[-1].dtype))

    def _note_rounding(self, optimizer: Optimizer, narrow: list[Tensor]) -> None:
        if narrow and self._updates == FIRST_LOOK and loses_updates(optimizer, least_rate(narrow)):
            dtype = narrow[0].dtype
            message = f"Many updates are too small for {short_name(dtype)} weights, so the model learns more slowly."
            self.run.findings.note("updates-rounded", f"{message} {self._use_fp32_weights(dtype)}.")

    def _judge(self, weights: int, rate: float, dtype: torch.dtype, values: list[float]) -> None:
        if any(values[:weights]):
            self._stop()
        elif not any(values[weights:]):
            self._warn(f"the gradients are all zero. {self._for_zero_gradients()}")
        elif rate <= self._first_rate:  # otherwise it is warming up
            cure = self._use_fp32_weights(dtype) if dtype in HALVES else "Raise the learning rate"
            self._warn(f"the updates are too small to change {short_name(dtype)} weights. {cure}")

    def _for_zero_gradients(self) -> str:
        plan = self.run.plan
        if any(finding.code == "overflow" for finding in self.run.findings):
            return "Run %amp why to see the cause and its cure"
        if plan.dtype == "float16" and plan.loss_scale != "dynamic":
            scaling = "" if plan.casts_weights else "--loss-scale dynamic or "
            return f"They may lie below fp16's least value, 6e-08. Use {scaling}{wider_range(plan.runtime)}"
        return "Check that the loss depends on the model, and that zero_grad() does not follow backward()"

    def _warn(self, why: str) -> None:
        self.run.findings.warn(CODE, f"The optimizer's steps change no weight, because {why}.")

    def _stop(self) -> None:
        self._sample = None
        self.run.findings.withdraw(CODE)
        self.run.events.weights_changing.discard(self._update)

    def conclude(self, error: BaseException | None) -> None:
        if error is None:
            self._reads.collect(wait=True)
