"""The functions of torch that load, copy, convert or average weights, and so must know that they are converted."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from amp_nb.compat.patches import Patch
from amp_nb.precision.weights.ledger import Ledger


class Owner(Protocol):
    ledger: Ledger

    def unconverted(self) -> AbstractContextManager[None]: ...


_LOAD_WEIGHTS: Patch[Owner] = Patch(nn.Module, "load_state_dict")
_LOAD_STATE: Patch[Owner] = Patch(Optimizer, "load_state_dict")
_COPY_WEIGHT: Patch[Owner] = Patch(nn.Parameter, "__deepcopy__")
_COPY_BUFFER: Patch[Owner] = Patch(Tensor, "__deepcopy__")
_AVERAGE: Patch[Owner] = Patch(AveragedModel, "update_parameters")


def _loaded(patch: Patch[Owner], *args: Any, **kwargs: Any) -> Any:
    """torch rounds what it loads to the weights' dtype, so a checkpoint goes into the original one."""
    __tracebackhide__ = True
    with patch.owner.unconverted() if patch.owner else nullcontext():
        return patch.original(*args, **kwargs)


@_LOAD_WEIGHTS.stand_in
def load_weights(*args: Any, **kwargs: Any) -> Any:
    return _loaded(_LOAD_WEIGHTS, *args, **kwargs)


@_LOAD_STATE.stand_in
def load_optimizer_state(*args: Any, **kwargs: Any) -> Any:
    return _loaded(_LOAD_STATE, *args, **kwargs)


def _copied(patch: Patch[Owner], tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    twin = patch.original(tensor, memo)
    if patch.owner:
        patch.owner.ledger.note_copy(tensor, twin, memo)
    return twin


@_COPY_WEIGHT.stand_in
def copy_weight(self: Tensor, memo: dict[int, Any]) -> Tensor:
    return _copied(_COPY_WEIGHT, self, memo)


@_COPY_BUFFER.stand_in
def copy_buffer(self: Tensor, memo: dict[int, Any]) -> Tensor:
    return _copied(_COPY_BUFFER, self, memo)


@_AVERAGE.stand_in
def update_average(self: AveragedModel, model: Any) -> None:
    """An average that is never called keeps its dtype, and torch refuses to mix the two."""
    __tracebackhide__ = True

    def matched(kind: str) -> Callable[[], list[Tensor]]:
        pairs = zip(getattr(self.module, kind)(), getattr(source, kind)(), strict=False)
        tensors = [tensor.detach().to(average.dtype) for average, tensor in pairs]
        return lambda: tensors

    source = model
    if _AVERAGE.owner:
        model = SimpleNamespace(parameters=matched("parameters"), buffers=matched("buffers"))
    _AVERAGE.original(self, model)


def _own_conversion(name: str) -> Patch[Owner]:
    patch: Patch[Owner] = Patch(nn.Module, name)

    @patch.stand_in
    def convert(self: nn.Module) -> nn.Module:
        patch.original(self)
        if patch.owner:
            patch.owner.ledger.keep_as_they_are(self)
        return self

    return patch


_CONVERSIONS = map(_own_conversion, ("half", "bfloat16", "double"))
PATCHES = _LOAD_WEIGHTS, _LOAD_STATE, _COPY_WEIGHT, _COPY_BUFFER, _AVERAGE, *_CONVERSIONS
