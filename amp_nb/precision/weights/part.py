"""Decides when a model is converted, and casts what enters it."""

import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Phase
from amp_nb.precision.weights.ledger import Ledger
from amp_nb.precision.weights.patches import PATCHES
from amp_nb.precision.weights.stepping import Stepping
from amp_nb.state.containers import map_tensors


class Weights(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._dtype = run.dtype
        self.ledger = Ledger(run)
        self._stepping = Stepping(run, self.ledger)
        # For each model, whether its inputs are cast.
        self._ready: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        run.events.forward.listen(self._forward, Phase.PREPARE)
        run.events.update.listen(self._stepping.before)
        run.events.update_done.listen(self._stepping.take_back, Phase.PREPARE)
        run.around_outermost.add(self._cast_inputs)
        run.around_every_module.add(self._match_weight)

    def install(self, stack: ExitStack) -> None:
        for patch in PATCHES:
            patch.install(stack, self)
        if not self.ledger.is_repeated and not self._ready:
            # Of several, one may be an average that is never called, and that 16 bits would spoil.
            words = set(re.findall(r"\w+", self.run.cell.source))
            named = [module for name, module in self.run.models.in_variables().items() if name in words]
            models = {id(each): each for each in named if next(each.parameters(), None) is not None}
            if len(models) == 1:
                self._convert(*models.values())

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._stepping.take_back()
        if module not in self._ready:
            self._convert(module)

    def _convert(self, model: nn.Module) -> None:
        self._ready[model] = self.ledger.convert(model)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        return map_tensors(value, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)

    def _cast_inputs(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        __tracebackhide__ = True
        if not self._ready.get(module):
            return proceed(module, args, kwargs)
        args, kwargs = self._cast((args, kwargs), self._dtype)
        if self._dtype is not torch.float64:
            return proceed(module, args, kwargs)
        default = torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.float64)  # for the tensors that forward makes itself
            output = proceed(module, args, kwargs)
        finally:
            torch.set_default_dtype(default)
        return self._cast(output, default) if self.run.plan.request.outputs == "fp32" else output

    def _is_new_layer(self, module: nn.Module) -> bool:
        has_fp32 = any(each.dtype is torch.float32 for each in module.parameters(recurse=False))
        return has_fp32 and module not in self.ledger.kept and not self.run.own_work

    def _match_weight(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        """Autocast leaves these layers alone, and they refuse an fp32 input with 16-bit weights."""
        __tracebackhide__ = True
        if self._dtype is torch.float64 and self._is_new_layer(module):
            self.ledger.convert(module)  # with no autocast, it would not fit in
        if isinstance(module, NORMALISATION_LAYERS):
            state = getattr(module, "running_mean", None)
            state = getattr(module, "weight", None) if state is None else state
            if id(state) in self.ledger.converted:
                args = self._cast(args, self._dtype)
        return proceed(module, args, kwargs)

    @contextmanager
    def unconverted(self) -> Iterator[None]:
        models = list(self._ready)
        try:
            with self.run.working():
                self._convert_back()
            yield
        finally:
            for model in models:
                self._convert(model)

    def restore(self) -> None:
        try:
            may_lose_updates = self._stepping.has_trained or self.ledger.has_master
            if may_lose_updates and not self.ledger.is_repeated and self._dtype is not torch.float64:
                for model in list(self._ready):
                    self._warn_if_rounded(model)
        finally:
            self.ledger.is_repeated = True
            self._convert_back()

    def _warn_if_rounded(self, model: nn.Module) -> None:
        known, has_trained = self.ledger.converted, self._stepping.has_trained
        weights = [each for each in model.parameters() if id(each) in known]
        if not weights or any(known[id(each)].is_trained for each in weights):
            return
        if has_trained and any(each.grad is not None for each in weights):
            return
        now, before = weights[0].data, known[id(weights[0])].original
        if not is_lazy(weights[0]) and before.numel() and not torch.equal(now, before.to(now)):
            name = self.run.models.place(model).variable
            cure = f"Add --keep-fp32 {name}" if has_trained else "Use fp16, which needs no master copy"
            self.run.findings.warn(
                "rounded-copy",
                f"{name} was changed with no optimizer of torch's while its weights were 16-bit, so small "
                f"updates, such as an average's, were rounded away. {cure}.",
                name,
            )

    def hand_over(self) -> None:
        self._convert_back()

    def _convert_back(self) -> None:
        self._stepping.take_back()
        self.ledger.convert_back()
        self._stepping.restore_state()
        self._ready.clear()
