"""What stays on the device from one step to the next: weights, gradients and optimizer state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.spec.policy import Policy
from amp_nb.state.containers import tensors_in

FP32 = 4  # bytes


@dataclass(frozen=True)
class Amount:
    floats: int = 0  # how many numbers a change of precision would convert
    float_bytes: int = 0
    other_bytes: int = 0

    @classmethod
    def of(cls, tensors: Iterable[Tensor], device: str) -> "Amount":
        floats = float_bytes = other_bytes = 0
        for whole in {id(each): each for each in tensors}.values():
            for tensor in _stored(whole) if whole.device.type == device else ():
                if tensor.is_floating_point() and tensor.element_size() > 1:
                    floats, float_bytes = floats + tensor.numel(), float_bytes + tensor.nbytes
                else:
                    other_bytes += tensor.nbytes
        return cls(floats, float_bytes, other_bytes)

    def size(self, width: int | None = None) -> int:
        """In bytes: as it is, or with `width` bytes for each floating-point number."""
        return (self.float_bytes if width is None else self.floats * width) + self.other_bytes


def _stored(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold its data."""
    if nn.parameter.is_lazy(tensor):
        return []
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # sharded or quantised
        members = (getattr(tensor, name) for name in flatten()[0])
        return [each for member in members if isinstance(member, Tensor) for each in _stored(member)]
    return [tensor] if tensor.layout is torch.strided else []


@dataclass(frozen=True)
class Resident:
    weights: Amount = Amount()
    gradients: Amount = Amount()
    state: Amount = Amount()
    trained: int = 0  # how many of the weights' numbers take gradients
    scratch: int = 0  # how many numbers an optimizer step holds in temporaries

    def size(self) -> int:
        return self.weights.size() + self.gradients.size() + self.state.size()

    def wide_copies(self, policy: Policy, on_host: bool) -> tuple[int, int]:
        """Beside converted weights: the bytes of the originals, which wait on the host, and of a master copy."""
        in_master = self.trained if policy.has_master else 0
        waiting = self.weights.floats - in_master if policy.converts_weights and on_host else 0
        return waiting * FP32, in_master * FP32

    def or_larger(self, other: "Resident") -> "Resident":
        """Each amount at its largest."""
        return Resident(
            max(self.weights, other.weights, key=Amount.size),
            max(self.gradients, other.gradients, key=Amount.size),
            max(self.state, other.state, key=Amount.size),
            max(self.trained, other.trained),
            max(self.scratch, other.scratch),
        )


def weights_in(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> list[Tensor]:
    stepped = (
        each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]
    )
    weights = (each for model in models for each in (*model.parameters(), *model.buffers()))
    return list({id(each): each for each in (*weights, *stepped)}.values())


def gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    return [each.grad for each in weights if each.is_leaf and each.grad is not None]


def measure(
    weights: Sequence[Tensor], optimizers: Sequence[Optimizer], device: str, reads_gradients: bool
) -> Resident:
    """Unless it `reads_gradients`, each weight that needs a gradient is taken to have one."""
    trained = Amount.of((each for each in weights if each.requires_grad), device)
    state = (each for optimizer in optimizers for each in tensors_in(list(optimizer.state.values())))
    return Resident(
        Amount.of(weights, device),
        Amount.of(gradients_of(weights), device) if reads_gradients else trained,
        Amount.of(state, device),
        trained.floats,
        max((_scratch(each, device) for each in optimizers), default=0),
    )


def expected(
    measured: Resident, weights: Sequence[Tensor], optimizers: Sequence[Optimizer], device: str
) -> Resident:
    """For a first step that did not finish: with the gradients and the state that it would have made."""
    trained = Amount.of((each for each in weights if each.requires_grad), device)
    copies = max(map(_state_copies, optimizers), default=2)  # a trainer that hides its optimizer uses Adam
    state = Amount(copies * trained.floats, copies * trained.float_bytes)
    return measured.or_larger(replace(measured, gradients=trained, state=state))


def _state_copies(optimizer: Optimizer) -> int:
    return int(bool(optimizer.defaults["momentum"])) if isinstance(optimizer, torch.optim.SGD) else 2


def _scratch(optimizer: Optimizer, device: str) -> int:
    """Adam and its kin take a square root: of all weights at once on a GPU, and else of one, with a quotient."""
    if isinstance(optimizer, torch.optim.SGD):
        return 0
    sizes = [0]
    for group in optimizer.param_groups:
        counts = [Amount.of([each], device).floats for each in group["params"] if each.requires_grad]
        at_once = group.get("foreach", False)
        if not group.get("fused"):
            at_once = device != "cpu" if at_once is None else at_once
            sizes.append(sum(counts) if at_once else 2 * max(counts, default=0))
    return max(sizes)
