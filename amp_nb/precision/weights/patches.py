"""The functions of torch that load, save, copy, convert or average weights, and so must know of a conversion."""

import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from amp_nb.compat.compiler import transparent
from amp_nb.compat.module_state import own_tensors
from amp_nb.compat.patches import Patch
from amp_nb.compat.training import FOREACH_LERP
from amp_nb.precision.weights.part import Weights
from amp_nb.state.optimizer_state import weights_of

_AVERAGE: Patch[Weights] = Patch(AveragedModel, "update_parameters")


def _announcing(kind: type, name: str, announce: Callable[..., object]) -> Patch[Weights]:
    """A method whose calls first go to `announce`, after the run's part."""
    patch: Patch[Weights] = Patch(kind, name)

    @patch.stand_in
    @transparent
    def announced(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not torch.compiler.is_dynamo_compiling() and patch.owner is not None:
            announce(patch.owner, *args, **kwargs)
        return patch.original(*args, **kwargs)

    return patch


def _load(part: Weights, module: nn.Module, state_dict: object = None, *_: object, **__: object) -> None:
    part.about_to_load(module, state_dict)


def _load_state(part: Weights, optimizer: Optimizer, *_: object, **__: object) -> None:
    part.lend(weights_of(optimizer))  # torch gives the state its weights' dtype


def _save(part: Weights, module: nn.Module, *_: object, **__: object) -> None:
    part.about_to_save(own_tensors(module).values())  # torch calls it for each child too


def _save_pretrained(part: Weights, model: nn.Module, *_: object, **__: object) -> None:
    part.about_to_save(model.parameters())  # their dtype goes into config.json before `state_dict` is called


def _cast(part: Weights, module: nn.Module, *_: object, **__: object) -> None:
    if not part.run.own_work:
        part.about_to_cast(module)


def _to(part: Weights, module: nn.Module, *args: object, **kwargs: object) -> None:
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        _cast(part, module)


def _new_parameter(part: Weights, *_: object, **__: object) -> None:
    if not part.run.own_work:
        part.has_new_layers = True
        part.ready.clear()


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
    return _announcing(model_class, "save_pretrained", _save_pretrained)


def library_patches() -> list[Patch[Weights]]:
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return [_saving_pretrained(model_class)] if model_class else []


LOAD_WEIGHTS = _announcing(nn.Module, "load_state_dict", _load)
PATCHES = (
    LOAD_WEIGHTS,
    _announcing(Optimizer, "load_state_dict", _load_state),
    _announcing(nn.Module, "state_dict", _save),
    _announcing(nn.Module, "register_parameter", _new_parameter),
    _announcing(nn.Module, "to", _to),
    *(_announcing(nn.Module, name, _cast) for name in ("half", "bfloat16", "float", "double")),
    _AVERAGE,
    _copying(nn.Parameter),
    _copying(Tensor),
    _interpolating(Tensor, "lerp_"),
    *(_interpolating(*each) for each in FOREACH_LERP),
)
