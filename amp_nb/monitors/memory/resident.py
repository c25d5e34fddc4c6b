"""The bytes of what stays on the device from one step to the next: weights, gradients and optimizer state."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.modules import modules_of, own_tensors
from amp_nb.core.context import Context
from amp_nb.state.containers import tensors_in
from amp_nb.state.optimizer_state import weights_of


def of_models(run: Context) -> tuple[int, int]:
    """All their weights, and those that can be trained."""
    models = run.models.with_weights()
    if len(models) == 1:  # several may share weights. The precision says what they are converted to.
        return run.models.recalled(models[0], _of_model, run.plan.device, run.plan.precision)
    return _of_weights(
        [x for each in models for x in chain(each.parameters(), each.buffers())], run.plan.device
    )


def _of_model(model: nn.Module, device: str, precision: str) -> tuple[int, int]:
    return _of_weights([x for each in modules_of(model) for x in own_tensors(each).values()], device)


def _of_weights(weights: list[Tensor], device: str) -> tuple[int, int]:
    return _bytes(weights, device), _bytes((each for each in weights if each.requires_grad), device)


def of_optimizers(optimizers: Sequence[Optimizer], device: str) -> dict[str, int]:
    """A trained weight stands for its gradient, since reading one that another thread is dropping can crash torch."""
    weights, gradients = _of_weights([x for each in optimizers for x in weights_of(each)], device)
    state = (x for each in optimizers for x in tensors_in(list(each.state.values())))
    return {"weights": weights, "gradients": gradients, "optimizer": _bytes(state, device)}


def _bytes(tensors: Iterable[Tensor], device: str) -> int:
    distinct = {id(each): each for each in tensors}.values()
    return sum(part.nbytes for each in distinct if each.device.type == device for part in _stored(each))


def _stored(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold its data."""
    if nn.parameter.is_lazy(tensor):
        return []
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # sharded or quantised
        members = (getattr(tensor, name) for name in flatten()[0])
        return [each for member in members if isinstance(member, Tensor) for each in _stored(member)]
    return [tensor] if tensor.layout is torch.strided else []
