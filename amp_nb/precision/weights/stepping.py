"""An optimizer's step on converted weights: in their dtype, or for fp16 with the weights widened meanwhile."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_nb.core.context import Context
from amp_nb.precision.scaling.gradients import any_of, not_finite
from amp_nb.precision.weights.ledger import Converted, Ledger, merged
from amp_nb.state.containers import HALVES
from amp_nb.state.optimizer_state import match_state, weights_of


def _set_gradient(weight: Tensor, holder: Tensor, values: Tensor) -> None:
    """The master copy needs gradients too small for fp16, and only .data accepts another dtype."""
    if holder.dtype == weight.dtype:
        weight.grad = holder.copy_(values)
        return
    values, holder.data = values.data, weight.data
    weight.grad = holder
    holder.data = values


class Stepping:
    def __init__(self, run: Context, ledger: Ledger) -> None:
        self._run, self._ledger, self._dtype = run, ledger, run.dtype
        self.has_trained = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those whose state changed dtype
        self._widened: list[tuple[Tensor, Tensor, Tensor]] = []  # each weight, its fp16 data and its gradient

    def before(self, optimizer: Optimizer) -> None:
        self.take_back()
        self._ledger.adopt(weights_of(optimizer))
        known = self._ledger.converted
        weights = [weight for weight in weights_of(optimizer) if id(weight) in known]
        for weight in weights:
            self.has_trained = known[id(weight)].is_trained = True
        if not weights or self._run.skip_update:
            return
        if self._dtype is not torch.float16 or isinstance(optimizer, torch.optim.LBFGS):
            if optimizer not in self._optimizers:
                self._optimizers.add(optimizer)
                match_state(optimizer, weights)
            return
        if self._run.plan.loss_scale == "off":
            flag = any_of([not_finite(weight.grad) for weight in weights if weight.grad is not None])
            if flag is not None and flag.item():
                self._run.skip_update = True
                return
        # fp16 cannot hold Adam's epsilon or its squared gradients, so the step itself runs in fp32.
        # The weights themselves change dtype, so that a step hook or a subclass edits the real ones.
        for weight in weights:
            self._widen(weight, known[id(weight)])
        if loaded_narrow := [weight for weight in weights if known[id(weight)].dtype in HALVES]:
            self._optimizers.add(optimizer)
            match_state(optimizer, [weight for weight in loaded_narrow if weight.grad is not None])

    def _widen(self, weight: Tensor, converted: Converted) -> None:
        gradient = weight.grad
        if gradient is None or weight.dtype != self._dtype:
            return
        dtype = torch.promote_types(converted.dtype, torch.float32)
        if self._ledger.has_master:
            converted.original = merged(weight.data, converted.original.to(dtype))
        wide = converted.original if self._ledger.has_master else weight.data.to(dtype)
        self._widened.append((weight, weight.data, gradient))
        weight.grad, weight.data = None, wide
        weight.grad = gradient.to(dtype)

    def take_back(self, *_: Any) -> None:
        while self._widened:
            weight, narrow, holder = self._widened[-1]
            wide, gradient = weight.data, weight.grad
            if self._ledger.has_master and wide.dtype != narrow.dtype:
                self._ledger.converted[id(weight)].original = wide  # an optimizer may assign to .data
            weight.grad, weight.data = None, narrow.copy_(wide)
            if gradient is not None:
                with torch.no_grad():
                    _set_gradient(weight, holder, gradient)
            self._widened.pop()

    def restore_state(self) -> None:
        with torch.inference_mode(False):
            while self._optimizers:
                optimizer = self._optimizers.pop()
                # The state of an fp16 weight stays in fp32, since fp16 cannot hold it.
                match_state(optimizer, (w for w in weights_of(optimizer) if w.dtype is not torch.float16))
