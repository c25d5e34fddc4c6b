"""bf16-true, fp16-true, fp16-master and fp64: converts each model, and casts its inputs as it is called."""

import re
import weakref
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.compat.modules import has_weights
from amp_nb.core.context import Context, Proceed
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.patterns import matching_modules
from amp_nb.precision.weights.layers import Layers
from amp_nb.precision.weights.ledger import Slot, slots_of
from amp_nb.precision.weights.part import Weights
from amp_nb.precision.weights.patches import WeightCalls
from amp_nb.spec.advice import choices
from amp_nb.spec.errors import AmpError
from amp_nb.state.containers import map_tensors

Value = TypeVar("Value")


def _cast(value: Value, dtype: torch.dtype) -> Value:
    return map_tensors(value, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


class ConvertedWeights(Weights):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._dtype, self._has_master = run.dtype, run.plan.policy.has_master
        self._is_repeated = False  # as around a decorated step
        self._kept: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # by --keep-fp32
        self._layers = Layers(run)
        run.events.forward.listen(self._forward, Phase.PREPARE)
        run.around_outermost.add(self._cast_inputs)

    def install(self, stack: ExitStack) -> None:
        WeightCalls(self).install_patches(stack)
        self._listen_to_steps()
        if not self._is_repeated and not self.ready:
            # Of several, one may be an average that is never called, and that 16 bits would spoil.
            words = set(re.findall(r"\w+", self.run.cell.source))
            named = [module for name, module in self.run.models.in_variables().items() if name in words]
            models = {id(each): each for each in named if has_weights(each)}
            if len(models) == 1:
                self._convert(*models.values())

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if module not in self.ready:
            self._convert(module)

    def _update(self, optimizer: Optimizer) -> None:
        if not self.ready:  # the cell has loaded weights since the model's call
            for model in list(self.ledger.homes):
                self._convert(model)
        super()._update(optimizer)

    def _convert(self, model: nn.Module) -> None:
        self._kept.update(each for _, match in matching_modules(self.run, model) for each in match.modules())
        slots = slots_of(modules := list(model.modules()))
        self._refuse_own_ddp(modules)
        self._adopt(tensor for *_, tensor in slots)
        with self.ledger.changing(modules):
            for slot in slots:
                self._convert_tensor(slot)
        entries = self.ledger.entries_of(tensor for *_, tensor in slots if isinstance(tensor, nn.Parameter))
        if homes := [each.home for each in entries if each.held == self._dtype]:
            self.ledger.homes[model], self.ledger.has_converted = homes[0], True
        self._layers.match_norms(modules)
        self.ready[model] = model not in self._kept  # whether its inputs are cast

    def _convert_tensor(self, slot: Slot) -> None:
        module, _, tensor = slot
        dtype = tensor.data.dtype
        if not dtype.is_floating_point or hasattr(tensor, "quant_state"):  # packed bits, whatever the dtype
            return
        if module in self._kept:
            self.ledger.hold(slot, dtype)
        elif self._has_master and isinstance(module, NORMALISATION_LAYERS):
            self.ledger.hold(slot, torch.float32)
        else:
            # Saving the accelerator's memory is the point, but a decorated step would copy on every call.
            stays = (self._has_master and tensor.requires_grad) or self._is_repeated
            self.ledger.hold(slot, self._dtype, on_host=not stays)

    def _refuse_own_ddp(self, modules: list[nn.Module]) -> None:
        """Its hooks sit on graph nodes that a change of dtype replaces, so it would stop averaging."""
        for each in modules:
            if isinstance(each, DistributedDataParallel) and (
                self._dtype is torch.float16 or next(each.parameters()).dtype != self._dtype
            ):
                raise AmpError(
                    f"{self.run.plan.precision} changes the weights' dtype, which DistributedDataParallel does "
                    f"not survive. Use {choices(self.run.plan.runtime, 'bf16', 'fp16')}, or the plain model with "
                    "%%amp --nproc."
                )

    def _cast_inputs(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> object:
        if not self.ready.get(module):
            return proceed(module, args, kwargs)
        args, kwargs = _cast((args, kwargs), self._dtype)
        if self._dtype is not torch.float64:
            return proceed(module, args, kwargs)
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64)  # for the tensors that forward makes itself
            output = proceed(module, args, kwargs)
        finally:
            torch.set_default_dtype(default)
        return _cast(output, default) if self.run.plan.request.outputs == "fp32" else output

    def restore(self) -> None:
        try:
            if (self.has_trained or self._has_master) and not self._is_repeated and self._dtype.itemsize == 2:
                for model in list(self.ready):
                    self._warn_if_rounded(model)
        finally:
            self._is_repeated = True
            self._kept.clear()
            self.hand_over()

    def _warn_if_rounded(self, model: nn.Module) -> None:
        weight = next(model.parameters())
        entry = self.ledger.converted.get(id(weight))
        if entry is None or entry.original is None or entry.is_trained:
            return
        if (self.has_trained and weight.grad is not None) or torch.equal(weight, entry.original.to(weight)):
            return
        name = self.run.models.place(model).variable
        without_master = f"Use {choices(self.run.plan.runtime, 'fp16')}, which needs no master copy"
        cure = f"Add --keep-fp32 {name}" if self.has_trained else without_master
        self.run.findings.warn(
            "rounded-copy",
            f"{name} was changed with no optimizer of torch's while its weights were 16-bit, so small "
            f"updates, such as an average's, were rounded away. {cure}.",
            name,
        )
