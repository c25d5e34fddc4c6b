"""Says when optimizer steps change no weight. It stops looking as soon as one does."""

import time
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_nb.core.context import Context, Part
from amp_nb.core.late_reads import LateReads
from amp_nb.core.naming import number
from amp_nb.spec.advice import wider_range
from amp_nb.state.containers import HALVES, short_name
from amp_nb.state.optimizer_state import weights_of
from amp_nb.state.weight_sample import Change, WeightSample, can_sample, has_dense_gradient

CODE = "weights-not-moving"
ENOUGH_STEPS = 10
FEW_STEPS, PATIENCE = 3, 5.0  # slow steps are judged sooner: after this many, and this many seconds
RECHECK_EVERY = 50


class WeightUpdates(Part):
    """Compares a sample of the weights before and after a step."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._sample: WeightSample | None = None
        self._reads = LateReads(run)
        self._dtype = torch.float32  # of the sampled weights
        self._rate = self._first_rate = self._started = 0.0
        self._still_steps: set[int] = set()
        self._has_moved = False
        run.events.update.listen(self._update)
        run.events.update_done.listen(self._update_done)

    def _update(self, optimizer: Optimizer) -> None:
        run = self.run
        self._reads.collect()
        is_due = len(self._still_steps) < ENOUGH_STEPS or (run.steps + 1) % RECHECK_EVERY == 0
        if self._has_moved or self._sample or run.skip_update or not is_due:
            return
        rates = [group.get("lr") for group in optimizer.param_groups]
        self._rate = max((each for each in rates if isinstance(each, int | float)), default=-1.0)
        weights = [each for each in weights_of(optimizer) if each.grad is not None]
        if not weights:
            self._still(
                "none of the optimizer's weights has a gradient. Build the optimizer from the model that is "
                "being trained, and call backward() after zero_grad() and before step()"
            )
        elif self._rate == 0:
            self._still("the learning rate is 0. Raise it")
        elif self._can_judge(weights):
            run.untimed, self._dtype = True, weights[-1].dtype
            with run.working():
                self._sample = WeightSample(weights)
        else:
            self._moved()

    def _can_judge(self, weights: list[Tensor]) -> bool:
        # A read would cost XLA a graph, and a master copy moves where its 16-bit weight need not.
        run = self.run
        has_master = run.plan.policy.has_master or run.keeps_small_updates
        if run.plan.device == "xla" or has_master or run.backend.busy_capturing():
            return False
        return all(can_sample(each) and has_dense_gradient(each) for each in weights)

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        sample, self._sample = self._sample, None
        if not sample or skipped:
            return
        with self.run.working():
            weights = weights_of(optimizer)
            moved, change = sample.any_changed(weights), sample.change(weights)
        self._reads.start([*moved, *change], partial(self._judge, len(moved), self._rate, self._dtype))
        self._reads.collect()

    def _judge(self, weights: int, rate: float, dtype: torch.dtype, values: list[float]) -> None:
        change = Change.from_read(values[weights:])
        if any(values[:weights]) or (self.run.keeps_small_updates and change.with_gradient):
            self._moved()
        elif not change.with_gradient:
            self._still(self._why_gradients_are_zero())
        elif rate <= self._first_rate or not self._first_rate:  # otherwise it is warming up
            self._first_rate = self._first_rate or rate
            cure = "Raise the learning rate"
            if dtype in HALVES:
                cure = f"Use {short_name(dtype)} with fp32 weights, or raise the learning rate"
            self._still(
                f"the updates, from gradients up to {number(change.largest_gradient)}, are too small to "
                f"change {short_name(dtype)} weights. {cure}"
            )

    def _why_gradients_are_zero(self) -> str:
        plan = self.run.plan
        if any(finding.code == "overflow" for finding in self.run.findings):
            return "the gradients are all zero. Run %amp why to see the cause and its cure"
        if plan.dtype != "float16" or plan.loss_scale == "dynamic":
            return (
                "the gradients are all zero. Check that the loss depends on the model, and that zero_grad() "
                "does not come between backward() and step()"
            )
        wider = wider_range(plan.runtime)
        cure = f"Use {wider}" if plan.casts_weights else f"Use --loss-scale dynamic or {wider}"
        return (
            f"the gradients are all zero, as they are when they fall below fp16's least value, 6e-08. {cure}"
        )

    def _still(self, why: str) -> None:
        self._started = self._started or time.perf_counter()
        if len(self._still_steps) < ENOUGH_STEPS:
            self._still_steps.add(self.run.steps)
        slow = len(self._still_steps) >= FEW_STEPS and time.perf_counter() - self._started > PATIENCE
        if slow or len(self._still_steps) >= ENOUGH_STEPS:
            self.run.findings.warn(CODE, f"The optimizer's steps change no weight, because {why}.")

    def _moved(self) -> None:
        self._has_moved = True
        self._reads.clear()
        self.run.findings.withdraw(CODE)
        self.run.events.update.discard(self._update)
        self.run.events.update_done.discard(self._update_done)

    def restore(self) -> None:
        self._sample = None

    def conclude(self, error: BaseException | None) -> None:
        if error is None:
            self._reads.collect(wait=True)
