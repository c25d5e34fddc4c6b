"""An optimizer's step on converted weights: in their dtype, or for fp16 on fp32 stand-ins."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.engine.containers import HALVES
from amp_nb.engine.context import Context
from amp_nb.engine.optimizer_state import match_state, states_of, weights_of
from amp_nb.engine.scaling.gradients import any_of, not_finite
from amp_nb.engine.weights.ledger import Ledger, merged


class Stepping:
    def __init__(self, run: Context, ledger: Ledger) -> None:
        self._run, self._ledger, self._dtype = run, ledger, run.dtype
        self.trained: set[int] = set()  # weights
        self._optimizers: dict[int, Optimizer] = {}  # those whose state has changed dtype
        self._lent: list[tuple[Optimizer, dict[str, Any], list[Tensor]]] = []

    def before(self, optimizer: Optimizer) -> None:
        self.take_back()
        self._ledger.adopt(weights_of(optimizer))
        weights = [weight for weight in weights_of(optimizer) if id(weight) in self._ledger.converted]
        self.trained.update(map(id, weights))
        if not weights or self._run.skip_update:
            return
        if self._dtype is not torch.float16 or isinstance(optimizer, torch.optim.LBFGS):
            if id(optimizer) not in self._optimizers:
                self._optimizers[id(optimizer)] = optimizer
                match_state(optimizer, weights)
            return
        if self._run.plan.loss_scale == "off":
            flag = any_of([not_finite(weight.grad) for weight in weights if weight.grad is not None])
            if flag is not None and flag.item():
                self._run.skip_update = True
                return
        # fp16 cannot hold Adam's epsilon or its squared gradients, so the step itself runs in fp32.
        for group in optimizer.param_groups:
            self._lent.append((optimizer, group, group["params"]))
            group["params"] = [self._stand_in(optimizer, weight) for weight in group["params"]]

    def _stand_in(self, optimizer: Optimizer, weight: Tensor) -> Tensor:
        converted = self._ledger.converted.get(id(weight))
        if converted is None or weight.grad is None:
            return weight
        wide_dtype = torch.promote_types(converted.dtype, torch.float32)
        if self._ledger.has_master:
            converted.original = merged(weight.data, converted.original.to(wide_dtype))
        wide = converted.original if self._ledger.has_master else weight.data.to(wide_dtype)
        stand_in = nn.Parameter(wide)
        stand_in.grad = weight.grad.to(wide.dtype)
        for states in states_of(optimizer):
            states[stand_in] = states[weight]
        if converted.dtype in HALVES:
            self._optimizers[id(optimizer)] = optimizer
            match_state(optimizer, [stand_in])
        return stand_in

    def take_back(self, *_: Any) -> None:
        while self._lent:
            optimizer, group, weights = self._lent.pop()
            stand_ins, group["params"] = group["params"], weights
            for weight, stand_in in zip(weights, stand_ins, strict=False):
                if stand_in is not weight:
                    weight.detach().copy_(stand_in.detach())
                    for states in states_of(optimizer):
                        if state := states.pop(stand_in, None):
                            states[weight] = state
                        else:
                            states.pop(weight, None)

    def restore_state(self) -> None:
        with torch.inference_mode(False):
            while self._optimizers:
                optimizer = self._optimizers.popitem()[1]
                # The state of an fp16 weight stays in fp32, since fp16 cannot hold it.
                match_state(optimizer, (w for w in weights_of(optimizer) if w.dtype is not torch.float16))
