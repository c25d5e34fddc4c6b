"""Says when optimizer steps change no weight. It stops looking as soon as one does."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.backends.base import Reading
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Event
from amp_nb.core.naming import number
from amp_nb.state.containers import short_name

CODE = "weights-not-moving"
ENOUGH_STEPS = 10
FEW_STEPS, PATIENCE = 3, 5.0  # slow steps are judged sooner
RECHECK_EVERY = 50
MAX_SAMPLED = 8


class WeightUpdates(Part):
    """Follows the weights with the largest gradients across a step."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._before: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        self._readings: deque[tuple[Reading, float, torch.dtype]] = deque()
        self._rate = self._first_rate = self._started = 0.0
        self._still_steps: set[int] = set()
        events = run.events
        self._listeners: list[tuple[Event[...], Callable[..., None]]] = [
            (events.update, self._update),
            (events.update_done, self._update_done),
        ]
        for event, listener in self._listeners:
            event.listen(listener)

    def _update(self, optimizer: Any) -> None:
        run = self.run
        self._collect(wait=False)
        due = len(self._still_steps) < ENOUGH_STEPS or run.steps % RECHECK_EVERY == 0
        if self._before or run.skip_update or not due or self._update not in run.events.update.listeners:
            return
        groups = optimizer.param_groups
        rates = [group.get("lr") for group in groups]
        self._rate = max((each for each in rates if isinstance(each, int | float)), default=-1.0)
        weights = [each for group in groups for each in group["params"] if each.grad is not None]
        if not weights:
            self._still(
                "none of the optimizer's weights has a gradient. Build the optimizer from the model that is "
                "being trained, and call backward() after zero_grad() and before step()"
            )
        elif self._rate == 0:
            self._still("the learning rate is 0. Raise it")
        elif self._can_read(weights):
            self._sample(weights)
        else:
            self._moved()

    def _can_read(self, weights: list[Tensor]) -> bool:
        # A read would cost XLA a graph, and a master copy moves where its 16-bit weight need not.
        plan = self.run.plan
        if plan.device == "xla" or plan.policy.has_master or self.run.backend.busy_capturing():
            return False
        return all(
            type(each) in (Tensor, nn.Parameter)
            and each.device.type in ("cpu", "cuda")
            and each.is_floating_point()
            and each.numel()
            and each.grad is not None
            and each.grad.layout is torch.strided
            for each in weights
        )

    def _sample(self, weights: list[Any]) -> None:
        self.run.untimed = True
        stride = max(len(weights) // MAX_SAMPLED, 1)
        for weight in weights[::-stride]:
            gradient = weight.grad.detach().abs()
            index = gradient.argmax()
            self._before.append((weight, index, weight.detach().take(index), gradient.take(index)))

    def _update_done(self, optimizer: Any, skipped: bool) -> None:
        before, self._before = self._before, []
        if not before or skipped:
            return
        run = self.run
        with run.working():
            changed = [weight.detach().take(index) != old for weight, index, old, _ in before]
            reading = run.backend.read([*changed, *(gradient for *_, gradient in before)])
        self._readings.append((reading, self._rate, before[0][0].dtype))
        self._collect(wait=False)

    def _collect(self, wait: bool) -> None:
        while self._readings and (values := self._readings[0][0](wait)) is not None:
            _, rate, dtype = self._readings.popleft()
            changed, gradients = values[: len(values) // 2], values[len(values) // 2 :]
            if any(changed):
                self._moved()
            elif not any(gradients):
                self._still(self._zero_gradients())
            elif rate <= self._first_rate or not self._first_rate:  # otherwise it is warming up
                self._first_rate = self._first_rate or rate
                cure = "Raise the learning rate"
                if dtype in (torch.float16, torch.bfloat16):
                    cure = f"Use {short_name(dtype)} with fp32 weights, or raise the learning rate"
                self._still(
                    f"the updates, from gradients up to {number(max(gradients))}, are too small to change "
                    f"{short_name(dtype)} weights. {cure}"
                )

    def _zero_gradients(self) -> str:
        plan = self.run.plan
        if plan.dtype != "float16" or plan.loss_scale == "dynamic":
            return (
                "the gradients are all zero. Check that the loss depends on the model, and that zero_grad() "
                "does not come between backward() and step()"
            )
        cure = "Use bf16" if plan.casts_weights else "Use --loss-scale dynamic or bf16"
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
        self.run.findings.withdraw(CODE)
        self._readings.clear()
        for event, listener in self._listeners:
            event.discard(listener)

    def restore(self) -> None:
        self._before = []

    def conclude(self, error: BaseException | None) -> None:
        if error is None:
            self._collect(wait=True)
