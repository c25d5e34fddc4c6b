"""What stays on the device from one step to the next: weights, gradients and optimizer state."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.core.context import Context
from amp_nb.state.containers import tensors_in
from amp_nb.state.optimizer_state import weights_of


def measure(run: Context, optimizers: Sequence[Optimizer]) -> dict[str, int]:
    """The bytes of each, as they are now."""
    in_models = (x for model in run.models.with_weights() for x in (*model.parameters(), *model.buffers()))
    stepped = (weight for optimizer in optimizers for weight in weights_of(optimizer))
    weights = list({id(each): each for each in (*in_models, *stepped)}.values())
    trained = [each for each in weights if each.requires_grad]
    state = (each for optimizer in optimizers for each in tensors_in(list(optimizer.state.values())))
    # Reading a gradient that another thread is dropping can crash torch, so there its weight stands for it.
    gradients = trained if run.trains_on_threads else gradients_of(trained)
    device = run.plan.device
    return {
        "weights": _bytes(weights, device),
        "gradients": _bytes(gradients, device),
        "optimizer": _bytes(state, device),
    }


def gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    return [each.grad for each in weights if each.is_leaf and each.grad is not None]


def _bytes(tensors: Iterable[Tensor], device: str) -> int:
    return sum(part.nbytes for each in tensors if each.device.type == device for part in _stored(each))


def _stored(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold its data."""
    if nn.parameter.is_lazy(tensor):
        return []
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # sharded or quantised
        members = (getattr(tensor, name) for name in flatten()[0])
        return [each for member in members if isinstance(member, Tensor) for each in _stored(member)]
    return [tensor] if tensor.layout is torch.strided else []
