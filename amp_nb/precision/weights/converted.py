"""bf16-true, fp16-true, fp16-master and fp64: converts each model, and casts its inputs as it is called."""

import re
import weakref
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.core.context import Context, Proceed
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.patterns import matching_modules
from amp_nb.precision.scaling.unscaled import skip_if_not_finite
from amp_nb.precision.weights.ledger import Converted, own_tensors, reflatten, tensors_of
from amp_nb.precision.weights.part import Weights
from amp_nb.precision.weights.patches import PATCHES
from amp_nb.precision.weights.small_updates import STOCHASTIC
from amp_nb.precision.weights.stepping import Method, can_step_in_groups
from amp_nb.spec.advice import choices
from amp_nb.spec.errors import AmpError
from amp_nb.state.containers import map_tensors
from amp_nb.state.optimizer_state import weights_of

Value = TypeVar("Value")


def _cast(value: Value, dtype: torch.dtype) -> Value:
    return map_tensors(value, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


class ConvertedWeights(Weights):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._dtype, self._has_master = run.dtype, run.plan.policy.has_master
        self._is_repeated = False  # as around a decorated step
        self._kept: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # by --keep-fp32
        # For each model, whether its inputs are cast.
        self._ready: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._stepped: set[int] = set()  # weight ids
        run.events.forward.listen(self._forward, Phase.PREPARE)
        run.events.update.listen(self._update, Phase.PREPARE)
        run.around_outermost.add(self._cast_inputs)
        run.around_every_module.add(self._match_weight)

    def install(self, stack: ExitStack) -> None:
        for patch in PATCHES:
            patch.install(stack, self)
        self._listen_to_steps()
        if not self._is_repeated and not self._ready:
            # Of several, one may be an average that is never called, and that 16 bits would spoil.
            words = set(re.findall(r"\w+", self.run.cell.source))
            named = [module for name, module in self.run.models.in_variables().items() if name in words]
            models = {id(each): each for each in named if next(each.parameters(), None) is not None}
            if len(models) == 1:
                self._convert(*models.values())

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.stepping.take_back()
        if module not in self._ready:
            self._convert(module)

    def _convert(self, model: nn.Module) -> None:
        self._kept.update(each for _, match in matching_modules(self.run, model) for each in match.modules())
        self._refuse_own_ddp(model)
        self.ledger.adopt(tensors_of(model))
        self._convert_modules(list(model.modules()))
        self.run.converted_weights |= self.ledger.note_home(model)
        self._ready[model] = model not in self._kept

    def _convert_modules(self, modules: list[nn.Module]) -> None:
        with self.run.working(), torch.inference_mode(False):
            for module in modules:
                for name, tensor in own_tensors(module).items():
                    self._convert_tensor(module, name, tensor)
            reflatten(modules)

    def _convert_tensor(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        dtype = tensor.data.dtype
        if not dtype.is_floating_point or hasattr(tensor, "quant_state"):  # packed bits, whatever the dtype
            return
        if module in self._kept:
            if dtype == self._dtype:  # listed, so that it is not taken for a new layer
                self.ledger.hold(module, name, tensor, dtype)
        elif self._has_master and isinstance(module, NORMALISATION_LAYERS):
            if dtype is not torch.float32:
                self.ledger.hold(module, name, tensor, torch.float32)
        else:
            # Saving the accelerator's memory is the point, but a decorated step would copy on every call.
            stays = (self._has_master and tensor.requires_grad) or self._is_repeated
            self.ledger.hold(module, name, tensor, self._dtype, on_host=not stays)

    def _convert_again(self, entries: list[Converted]) -> None:
        modules = dict.fromkeys(each.owner() for each in entries)
        self._convert_modules([each for each in modules if each is not None])

    def _refuse_own_ddp(self, model: nn.Module) -> None:
        """Its hooks sit on graph nodes that a change of dtype replaces, so it would stop averaging."""
        for each in model.modules():
            if isinstance(each, DistributedDataParallel) and (
                self._dtype is torch.float16 or next(each.parameters()).dtype != self._dtype
            ):
                raise AmpError(
                    f"{self.run.plan.precision} changes the weights' dtype, which DistributedDataParallel does "
                    f"not survive. Use {choices(self.run.plan.runtime, 'bf16', 'fp16')}, or the plain model with "
                    "%%amp --nproc."
                )

    def _cast_inputs(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> object:
        __tracebackhide__ = True
        if not self._ready.get(module):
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

    def _is_new_layer(self, module: nn.Module) -> bool:
        has_fp32 = any(each.dtype is torch.float32 for each in module.parameters(recurse=False))
        return has_fp32 and module not in self._kept and not self.run.own_work

    def _match_weight(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> object:
        """CPU autocast leaves normalisation layers alone, and they refuse an fp32 input with 16-bit weights."""
        __tracebackhide__ = True
        if self._dtype is torch.float64 and self._is_new_layer(module):
            self._convert(module)  # with no autocast, it would not fit in
        if isinstance(module, NORMALISATION_LAYERS):
            state = getattr(module, "running_mean", None)
            state = getattr(module, "weight", None) if state is None else state
            if state is not None and id(state) in self.ledger.converted and state.dtype == self._dtype:
                args = _cast(args, self._dtype)
        return proceed(module, args, kwargs)

    def _update(self, optimizer: Optimizer) -> None:
        run = self.run
        self.stepping.take_back()
        self.ledger.adopt(weights_of(optimizer))
        weights = [each for each in weights_of(optimizer) if id(each) in self.ledger.converted]
        if not weights:
            return
        self._note_step(optimizer, weights)
        self._stepped.update(map(id, weights))
        is_unscaled_fp16 = self._dtype is torch.float16 and run.plan.loss_scale == "off"
        if is_unscaled_fp16 and not isinstance(optimizer, LBFGS):
            skip_if_not_finite(run, optimizer)
        if not run.skip_update:
            self.stepping.prepare(optimizer, weights, self._method(optimizer, weights))

    def _method(self, optimizer: Optimizer, weights: list[Tensor]) -> Method:
        if self._dtype is torch.float64 or isinstance(optimizer, LBFGS):
            return Method.PLAIN
        if self._has_master:
            return Method.MASTER
        is_fp16 = self._dtype is torch.float16
        if (
            optimizer not in self._cured
            and self.run.plan.device != "xla"
            and self._needs_cure(optimizer, weights)
        ):
            # Not a master copy: these precisions are chosen to save its memory.
            in_groups = can_step_in_groups(optimizer) and not is_fp16
            self._cured[optimizer] = Method.STOCHASTIC_IN_GROUPS if in_groups else Method.STOCHASTIC
            self._report_cure(optimizer, weights[0], self._dtype, STOCHASTIC)
        return self._cured.get(optimizer, Method.WIDENED if is_fp16 else Method.PLAIN)

    def restore(self) -> None:
        try:
            may_lose_updates = self.has_trained or self._has_master
            if may_lose_updates and not self._is_repeated and self._dtype is not torch.float64:
                for model in list(self._ready):
                    self._warn_if_rounded(model)
        finally:
            self._is_repeated = True
            self._convert_back()

    def _warn_if_rounded(self, model: nn.Module) -> None:
        known = self.ledger.converted
        weights = [each for each in model.parameters() if id(each) in known]
        if not weights or any(id(each) in self._stepped for each in weights):
            return
        if self.has_trained and any(each.grad is not None for each in weights):
            return
        before = known[id(weights[0])].original
        if before is None or is_lazy(weights[0]) or torch.equal(weights[0].data, before.to(weights[0].data)):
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

    def _convert_back(self) -> None:
        self._ready.clear()
        self._kept.clear()
        self._stepped.clear()
        super()._convert_back()
