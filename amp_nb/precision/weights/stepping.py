"""An optimizer's step on 16-bit weights, which are fp32 meanwhile wherever 16 bits would spoil it.

The weights themselves change dtype, so that a step hook or a subclass of the optimizer edits the real ones.
"""

import inspect
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from amp_nb.compat.training import has_own_pre_hooks
from amp_nb.core.context import Context
from amp_nb.precision.weights.ledger import Ledger
from amp_nb.state.optimizer_state import match_state, round_state, weights_of

_GROUPS = 16


class Method(Enum):
    PLAIN = auto()  # in the weights' dtype
    WIDENED = auto()  # in fp32, rounded to nearest: fp16 cannot hold Adam's epsilon or its squared gradients
    MASTER = auto()  # in an fp32 copy that is kept from step to step
    STOCHASTIC = auto()  # in fp32, rounded stochastically
    STOCHASTIC_IN_GROUPS = auto()  # the same for a few weights at a time, which needs little memory


@dataclass
class _Widened:
    weight: Tensor
    narrow: Tensor  # its 16-bit data
    gradient: Tensor  # the object that was its .grad
    method: Method


def can_step_in_groups(optimizer: Optimizer) -> bool:
    """Whether it updates each weight from that weight's gradient and state alone."""
    known = type(optimizer).__module__.startswith(("torch.optim.", "bitsandbytes."))
    return known and not isinstance(optimizer, LBFGS) and not has_own_pre_hooks(optimizer)


def _groups(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    limit, group, size = sum(each.numel() for each in weights) / _GROUPS, list[Tensor](), 0
    for weight in weights:
        if group and size + weight.numel() > limit:
            yield group
            group, size = [], 0
        group.append(weight)
        size += weight.numel()
    yield group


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
        self._run, self._ledger = run, ledger
        # The optimizers whose state may be in another dtype than their weights will come back to, each with the
        # method, the number of weights and the ledger's version that it was last made to suit.
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()
        self._widened: list[_Widened] = []
        self._due_in_groups: list[Tensor] = []
        self._hidden: list[tuple[Tensor, Tensor]] = []  # weights, and the gradients taken from them

    def prepare(self, optimizer: Optimizer, weights: list[Tensor], method: Method) -> None:
        """Get these weights of the ledger ready for the step that is about to run."""
        narrow = [] if method is Method.PLAIN else [each for each in weights if each.element_size() == 2]
        if self.optimizers.get(optimizer) != (suited := (method, len(weights), self._ledger.version)):
            self.optimizers[optimizer] = suited
            widened = set(map(id, narrow))
            match_state(optimizer, [each for each in weights if id(each) not in widened])
            for weight in () if method is Method.STOCHASTIC_IN_GROUPS else narrow:
                match_state(optimizer, [weight], self._wide_dtype(weight))
        narrow = [each for each in narrow if each.grad is not None]
        if method is Method.STOCHASTIC_IN_GROUPS:
            self._due_in_groups = narrow
        else:
            for weight in narrow:
                self._widen(weight, method)

    def _wide_dtype(self, weight: Tensor) -> torch.dtype:
        return torch.promote_types(self._ledger.converted[id(weight)].home, torch.float32)

    def _widen(self, weight: Tensor, method: Method) -> None:
        gradient, entry, dtype = weight.grad, self._ledger.converted[id(weight)], self._wide_dtype(weight)
        assert gradient is not None
        if method is Method.MASTER:
            wide = entry.original = entry.exact(weight).to(dtype)
        else:
            wide = weight.data.to(dtype)
        self._widened.append(_Widened(weight, weight.data, gradient, method))
        weight.data = wide
        weight.grad = gradient.to(dtype)

    def step_in_groups(self, optimizer: Optimizer) -> None:
        """Step the 16-bit weights now. The optimizer's own step then finds no gradient on them."""
        weights, self._due_in_groups = self._due_in_groups, []
        if not weights:
            return
        step = inspect.unwrap(type(optimizer).step)  # without its hooks, which run once, around the real step
        self._hidden = [(each, each.grad) for each in weights_of(optimizer) if each.grad is not None]
        gradients = {id(weight): gradient for weight, gradient in self._hidden}
        for weight, _ in self._hidden:
            weight.grad = None
        with self._run.working(), torch.no_grad():
            for group in _groups(weights):
                for weight in group:
                    weight.grad = gradients.pop(id(weight))
                    self._widen(weight, Method.STOCHASTIC)
                match_state(optimizer, group)
                step(optimizer)
                self._narrow_weights()
                in_bf16 = [each for each in group if each.dtype is torch.bfloat16]
                round_state(optimizer, in_bf16, self._ledger.rounding.copy)
                for weight in group:
                    weight.grad = None
        for weight, _ in self._hidden:
            weight.grad = gradients.get(id(weight))

    def take_back(self, *_: object) -> None:
        """After a step, also one that raised or was interrupted."""
        if self._widened:
            with self._run.working(), torch.no_grad():
                self._narrow_weights()
        while self._hidden:
            weight, gradient = self._hidden[-1]
            weight.grad = gradient
            self._hidden.pop()

    def _narrow_weights(self) -> None:
        while self._widened:
            each = self._widened[-1]
            weight, wide = each.weight, each.weight.data
            if wide.dtype != each.narrow.dtype:
                if each.method is Method.MASTER:
                    self._ledger.converted[id(weight)].original = wide  # an optimizer may assign to .data
                copy = self._ledger.rounding.copy if each.method is Method.STOCHASTIC else Tensor.copy_
                weight.data = copy(each.narrow, wide)
            if weight.grad is not None:
                _set_gradient(weight, each.gradient, weight.grad)
            self._widened.pop()

    def match_states(self) -> None:
        """Give each optimizer's state the dtype that its weights have now, unless that is fp16."""
        with self._run.working(), torch.inference_mode(False):
            for optimizer in sorted(self.optimizers, key=id):
                match_state(optimizer, [x for x in weights_of(optimizer) if x.dtype is not torch.float16])

    def narrow_states(self, dtypes: dict[int, torch.dtype]) -> None:
        """Undo a `match_states` that ran out of memory, in reverse. `dtypes` goes by weight id."""
        with self._run.working(), torch.inference_mode(False):
            for optimizer in sorted(self.optimizers, key=id, reverse=True):
                for weight in reversed(weights_of(optimizer)):
                    if dtypes.get(id(weight)) is torch.bfloat16:
                        match_state(optimizer, [weight], torch.bfloat16)
