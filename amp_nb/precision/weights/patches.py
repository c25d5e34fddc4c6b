"""The functions of torch that load, save, copy, convert or average weights, and so must know of a conversion."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from amp_nb.compat.compiler import transparent
from amp_nb.compat.patches import Patch
from amp_nb.compat.training import FOREACH_LERP
from amp_nb.precision.weights.ledger import own_tensors, tensors_of
from amp_nb.precision.weights.part import Weights
from amp_nb.state.optimizer_state import weights_of

LOAD_WEIGHTS: Patch[Weights] = Patch(nn.Module, "load_state_dict")
_LOAD_STATE: Patch[Weights] = Patch(Optimizer, "load_state_dict")
_SAVE_WEIGHTS: Patch[Weights] = Patch(nn.Module, "state_dict")
_AVERAGE: Patch[Weights] = Patch(AveragedModel, "update_parameters")


@LOAD_WEIGHTS.stand_in
def load_weights(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """torch rounds what it loads to the weights' dtype, so a checkpoint goes into the original one."""
    __tracebackhide__ = True
    part = LOAD_WEIGHTS.owner
    if part:
        part.about_to_load(self, args[0] if args else kwargs.get("state_dict"))
    with part.unconverted(tensors_of(self)) if part else nullcontext():
        return LOAD_WEIGHTS.original(self, *args, **kwargs)


@_LOAD_STATE.stand_in
def load_optimizer_state(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    part = _LOAD_STATE.owner
    if part is None:
        return _LOAD_STATE.original(self, *args, **kwargs)
    part.stepping.state_loaded(self)
    with part.unconverted(weights_of(self)):
        return _LOAD_STATE.original(self, *args, **kwargs)


@_SAVE_WEIGHTS.stand_in
@transparent
def save_weights(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    part = None if torch.compiler.is_dynamo_compiling() else _SAVE_WEIGHTS.owner
    if part is None or part.run.own_work:
        return _SAVE_WEIGHTS.original(self, *args, **kwargs)
    with part.being_saved(own_tensors(self).values()):  # torch calls it for each child too
        return _SAVE_WEIGHTS.original(self, *args, **kwargs)


@_AVERAGE.stand_in
def update_average(self: AveragedModel, model: Any, *args: Any, **kwargs: Any) -> Any:
    """An average that is never called keeps its dtype, and torch refuses to mix the two."""
    __tracebackhide__ = True

    def matched(kind: str) -> Callable[[], list[Tensor]]:
        pairs = zip(getattr(self.module, kind)(), getattr(source, kind)(), strict=False)
        tensors = [tensor.detach().to(average.dtype) for average, tensor in pairs]
        return lambda: tensors

    source = model
    if _AVERAGE.owner:
        model = SimpleNamespace(parameters=matched("parameters"), buffers=matched("buffers"))
    return _AVERAGE.original(self, model, *args, **kwargs)


def _copying(kind: type[Tensor]) -> Patch[Weights]:
    patch: Patch[Weights] = Patch(kind, "__deepcopy__")

    @patch.stand_in
    def copy(self: Tensor, memo: dict[int, Any], *args: Any, **kwargs: Any) -> Tensor:
        twin = patch.original(self, memo, *args, **kwargs)
        if patch.owner:
            patch.owner.ledger.note_copy(self, twin, memo)
        return twin

    return patch


def _casting(name: str) -> Patch[Weights]:
    patch: Patch[Weights] = Patch(nn.Module, name)

    @patch.stand_in
    def cast(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        __tracebackhide__ = True
        part = patch.owner
        names_dtype = name != "to" or any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
        with part.being_cast(self) if part and names_dtype and not part.run.own_work else nullcontext():
            return patch.original(self, *args, **kwargs)

    return patch


def _in_dtype_of(start: Any, end: Any) -> Any:
    if isinstance(start, Tensor):
        return end.to(start.dtype) if isinstance(end, Tensor) and end.is_floating_point() else end
    return [*map(_in_dtype_of, start, end)] if len(start) == len(end) else end


def _interpolating(target: object, name: str) -> Patch[Weights]:
    """An average written by hand keeps its dtype too. Unlike `add_` and `copy_`, `lerp_` refuses another."""
    patch: Patch[Weights] = Patch(target, name)

    @patch.stand_in
    @transparent
    def interpolate(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if len(args) > 1 and patch.owner is not None:
            args = args[0], _in_dtype_of(*args[:2]), *args[2:]
        return patch.original(*args, **kwargs)

    return patch


@cache
def _saving_pretrained(model_class: type) -> Patch[Weights]:
    """It writes the weights' dtype into config.json before it takes their `state_dict`."""
    patch: Patch[Weights] = Patch(model_class, "save_pretrained")

    @patch.stand_in
    def save(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with patch.owner.being_saved(tensors_of(self)) if patch.owner else nullcontext():
            return patch.original(self, *args, **kwargs)

    return patch


def library_patches() -> list[Patch[Weights]]:
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return [_saving_pretrained(model_class)] if model_class else []


PATCHES = (
    LOAD_WEIGHTS,
    _LOAD_STATE,
    _SAVE_WEIGHTS,
    _AVERAGE,
    _copying(nn.Parameter),
    _copying(Tensor),
    *map(_casting, ("half", "bfloat16", "float", "double", "to")),
    _interpolating(Tensor, "lerp_"),
    *(_interpolating(*each) for each in FOREACH_LERP),
)
