"""Gives every rank the cures that any of them has found, since each one checks a batch of its own."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.distributed import allows_uneven_inputs, has_group
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.cures import Cures
from amp_nb.precision.scaling.spoiled import gradient_state
from amp_nb.state.models import Model


class SharedCures(Part):
    """The ranks exchange them only after a backward pass that all of them are known to have run.

    That is the 1st, 2nd, 4th, 8th... such pass, and each one that overflowed, which they all learn together.
    """

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._wrappers: dict[int, list[DistributedDataParallel]] = {}
        self._groups: list[Any] = []  # those that share the coming backward pass
        self._witnesses: list[tuple[nn.Parameter, object]] = []  # their gradients change in that pass
        self._passes = 0
        self._overflowed = False
        run.events.model.listen(self._new_model)
        run.events.shared_pass.listen(self._shared_by_all)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if not (model.has_weights and has_group()):
            return
        if wrappers := [each for each in module.modules() if isinstance(each, DistributedDataParallel)]:
            self._wrappers[id(module)] = wrappers
            self.run.events.forward.listen(self._forward)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        for wrapper in self._wrappers.get(id(module), ()) if torch.is_grad_enabled() else ():
            if wrapper.require_backward_grad_sync and not allows_uneven_inputs(wrapper):
                trained = [each for each in wrapper.parameters() if each.requires_grad]
                self._witnesses = [(each, None) for each in (*trained[:1], *trained[-1:])]
                self._expect(wrapper.process_group)

    def _shared_by_all(self) -> None:
        self._witnesses = []
        self._expect(dist.group.WORLD)

    def _expect(self, group: Any) -> None:
        self._groups = [group]
        self.run.events.overflow.listen(self._overflow)
        self.run.events.backward.listen(self._backward)
        self.run.events.backward_done.listen(self._backward_done)

    def _backward(self, call: BackwardCall) -> None:
        self._witnesses = [(weight, gradient_state(weight)) for weight, _ in self._witnesses]

    def _overflow(self, late: bool) -> None:
        self._overflowed = bool(self._groups)

    def _backward_done(self, call: BackwardCall) -> None:
        if not self._groups or not call.accumulate_grad:
            return
        if self._witnesses and all(gradient_state(weight) == before for weight, before in self._witnesses):
            return  # this rank has made a pass through some other model first
        (group,), self._groups, self._witnesses = self._groups, [], []
        self._passes += 1
        overflowed, self._overflowed = self._overflowed, False
        if overflowed or self._passes.bit_count() == 1:
            self.run.shared(Cures).exchange(self.run.steps + 1, group)

    def restore(self) -> None:
        self._groups, self._witnesses = [], []
