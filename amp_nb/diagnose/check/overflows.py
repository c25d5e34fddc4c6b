"""Cures an fp16 overflow that the first batch did not show.

In training the loss scaler has skipped the step, and the batch is examined then. In evaluation nothing would
skip it, so every output is looked at, and the call is made again with the cure.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import BackwardCall, version
from amp_nb.compat.features import Feature
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.diagnose.batches import ALWAYS_KEPT_BYTES
from amp_nb.diagnose.check.checker import Checker
from amp_nb.diagnose.check.first_batches import autocast_dtype
from amp_nb.diagnose.check.outputs import largest
from amp_nb.diagnose.held_inputs import HeldInputs, InputsFreed
from amp_nb.state.containers import floats_in, holds_state
from amp_nb.state.models import Model
from amp_nb.state.rollback import CannotRollBack, Rollback

MAX_HELD_CALLS = 4
EAGER_EXAMINATIONS = 3  # that find nothing; after them only the 4th, 8th, 16th... overflow is examined


class Overflows(Part):
    needs = (Feature.DIAGNOSIS,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._checker = run.shared(Checker)
        # The latest training call of each model, held from its forward pass to the end of the backward pass.
        self._calls: dict[int, HeldInputs] = {}
        self._suspects: set[int] = set()  # models whose batch was gone when its overflow became known
        self._fruitless: Counter[str] = Counter()
        events = run.events
        events.model.listen(self._new_model)
        events.forward.listen(self._forward)
        events.backward_done.listen(self._backward_done)
        events.overflow.listen(self._overflow)
        events.update_done.listen(self._update_done)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights:
            self._fruitless.clear()

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not (module.training and torch.is_grad_enabled()):
            self.run.around_outermost.add(self._evaluate)
        if not torch.is_grad_enabled():
            return
        if self._suspects and id(module) in self._suspects:
            self._suspects.discard(id(module))
            self._examine("training", module, args, kwargs, self.run.steps + 1)
        if len(self._calls) >= MAX_HELD_CALLS:
            del self._calls[next(iter(self._calls))]
        if module.training:
            self._calls[id(module)] = HeldInputs(args, kwargs, ALWAYS_KEPT_BYTES)

    def _backward_done(self, call: BackwardCall) -> None:
        if call.accumulate_grad:
            self._calls.clear()

    def _overflow(self, late: bool) -> None:
        if not self._calls:
            return self._suspect_every_model()
        for key, inputs in list(self._calls.items()):
            model = self.run.models.by_id.get(key)
            if model is not None and (module := model.ref()) is not None:
                try:
                    args, kwargs = inputs.get()
                except InputsFreed:
                    self._suspects.add(key)
                    continue
                with torch.enable_grad():
                    self._examine("training", module, args, kwargs, self.run.steps + 2)

    def _update_done(self, optimizer: torch.optim.Optimizer, skipped: bool) -> None:
        if self.run.loss_scale is not None:  # amp_nb's scaler tells of its overflows at once
            self.run.events.update_done.discard(self._update_done)
        elif skipped:
            self._suspect_every_model()

    def _suspect_every_model(self) -> None:
        self._suspects = set(map(id, self.run.models.with_weights()[-MAX_HELD_CALLS:]))

    def _examine(self, kind: str, module: nn.Module, args: Args, kwargs: Kwargs, step: int) -> bool:
        """Returns whether it found a cure. Most overflows in training only mean that the scale was too high."""
        self._fruitless[kind] += 1
        number = self._fruitless[kind]
        if (number > EAGER_EXAMINATIONS and number & (number - 1)) or not self._checker.can_check_now():
            return False
        if self._checker.check(module, args, kwargs, torch.float16, step).status != "cured":
            return False
        self._fruitless[kind] = 0
        return True

    def _evaluate(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        __tracebackhide__ = True
        trains = module.training and torch.is_grad_enabled()
        model = self.run.models.by_id.get(id(module))
        if trains or model is None or not model.has_weights or not self._can_repeat():
            return proceed(module, args, kwargs)
        take_back = _undoing(module, args, kwargs)
        output = proceed(module, args, kwargs)
        if self._is_finite(output) or not take_back():
            return output
        is_cured = self._examine("evaluation", module, args, kwargs, self.run.steps + 1)
        if not is_cured and not holds_state((args, kwargs)):
            return output
        del output
        return proceed(module, args, kwargs)

    def _can_repeat(self) -> bool:
        return self._checker.can_check_now() and autocast_dtype(self.run) is torch.float16

    def _is_finite(self, output: Any) -> bool:
        values = output if type(output) is Tensor else next(iter(floats_in(output)), None)
        if values is None or values.is_nested or values.is_meta or values.layout is not torch.strided:
            return True
        with self.run.working():
            return largest(values.detach()).item() < math.inf

    def restore(self) -> None:
        self._calls.clear()


def _undoing(module: nn.Module, args: Args, kwargs: Kwargs) -> Callable[[], bool]:
    """A function that takes back what the coming call does to its inputs, and says whether it could."""
    versions = [(each, version(each)) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    try:
        rollback = Rollback((args, kwargs) if holds_state((args, kwargs)) else (), holds_large_tensors=False)
    except CannotRollBack:
        return bool
    rollback.keep_attributes(module)

    def take_back() -> bool:
        if any(version(each) != before for each, before in versions):
            return False
        try:
            rollback.restore()
        except CannotRollBack:
            return False
        return True

    return take_back
