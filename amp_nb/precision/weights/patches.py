"""The functions of torch that load, save, copy, convert or average weights, and so must know of a conversion."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from amp_nb.compat.modules import own_tensors
from amp_nb.compat.patches import Patching, before, instead_of, library_patch
from amp_nb.compat.training import FOREACH_LERP
from amp_nb.precision.weights.part import Weights
from amp_nb.state.optimizer_state import weights_of

Function = Callable[..., Any]


class Loads(Patching):
    """Apart from the rest, since a run may resume before anything has been converted."""

    def __init__(self, part: Weights) -> None:
        self._part = part

    @before(nn.Module, "load_state_dict")
    def _load(self, module: nn.Module, state_dict: object = None, *_: object, **__: object) -> None:
        self._part.about_to_load(module, state_dict)


class WeightCalls(Loads):
    def install_patches(self, stack: ExitStack) -> None:
        super().install_patches(stack)
        if model_class := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
            library_patch(model_class, "save_pretrained", WeightCalls._save_pretrained).install(stack, self)

    def _save_pretrained(self, save: Function, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The weights' dtype goes into config.json before `state_dict` runs.
        self._part.about_to_save(model.parameters())
        return save(model, *args, **kwargs)

    @before(nn.Module, "state_dict")
    def _save(self, module: nn.Module, *_: object, **__: object) -> None:
        self._part.about_to_save(own_tensors(module).values())  # torch calls it for each child too

    @before(Optimizer, "load_state_dict")
    def _load_state(self, optimizer: Optimizer, *_: object, **__: object) -> None:
        self._part.lend(weights_of(optimizer))  # torch gives the state its weights' dtype

    @before(nn.Module, "half", "bfloat16", "float", "double")
    def _cast(self, module: nn.Module, *_: object, **__: object) -> None:
        if not self._part.run.own_work:
            self._part.about_to_cast(module)

    @before(nn.Module, "to")
    def _to(self, module: nn.Module, *args: object, **kwargs: object) -> None:
        if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
            self._cast(module)

    @before(nn.Module, "register_parameter")
    def _new_parameter(self, *_: object, **__: object) -> None:
        if not self._part.run.own_work:
            self._part.has_new_layers = True
            self._part.ready.clear()

    @instead_of(nn.Parameter, "__deepcopy__", traceable=True)
    @instead_of(Tensor, "__deepcopy__", traceable=True)
    def _copy(
        self, copy: Function, tensor: Tensor, memo: dict[int, Any], *args: Any, **kwargs: Any
    ) -> Tensor:
        twin = copy(tensor, memo, *args, **kwargs)
        self._part.ledger.note_copy(tensor, twin, memo)
        if twin.dtype is not tensor.dtype:  # it may become a layer of a converted model
            self._part.ready.clear()
        return twin

    @instead_of(AveragedModel, "update_parameters")
    def _average(
        self, update: Function, averaged: AveragedModel, model: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        """An average that is never called keeps its dtype, and torch refuses to mix the two."""

        def matched(kind: str) -> Callable[[], list[Tensor]]:
            pairs = zip(getattr(averaged.module, kind)(), getattr(model, kind)(), strict=False)
            tensors = [tensor.detach().to(average.dtype) for average, tensor in pairs]
            return lambda: tensors

        update(
            averaged,
            SimpleNamespace(parameters=matched("parameters"), buffers=matched("buffers")),
            *args,
            **kwargs,
        )

    @instead_of(Tensor, "lerp_", traceable=True)
    @instead_of(torch, *FOREACH_LERP, traceable=True)
    def _interpolate(self, lerp: Function, /, *args: Any, **kwargs: Any) -> Any:
        """An average written by hand keeps its dtype too. Unlike `add_` and `copy_`, `lerp_` refuses another."""
        return lerp(*args[:1], *(_in_dtype_of(args[0], end) for end in args[1:2]), *args[2:], **kwargs)


def _in_dtype_of(start: Any, end: Any) -> Any:
    if isinstance(start, Tensor):
        return end.to(start.dtype) if isinstance(end, Tensor) and end.is_floating_point() else end
    return [*map(_in_dtype_of, start, end)] if len(start) == len(end) else end
