"""What DDP, FSDP2 and DeepSpeed have in common: finding the weights that train, and keeping ranks equal."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, Graph
from amp_nb.compat.distributed import hides_leaves, is_sharded, sharded_models
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Event
from amp_nb.state.optimizer_state import weights_of

BUCKET_BYTES = 64 * 2**20


def in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
    """Run an in-place collective on many tensors, with few messages. Autograd sees no change."""
    buckets: dict[Any, list[list[Tensor]]] = {}
    filled: dict[Any, int] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        if filled.get(kind, BUCKET_BYTES) >= BUCKET_BYTES:
            buckets.setdefault(kind, []).append([])
            filled[kind] = 0
        buckets[kind][-1].append(tensor.data)
        filled[kind] += tensor.nbytes
    for bucket in (bucket for same_kind in buckets.values() for bucket in same_kind):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, piece in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(piece.view(tensor.shape))


def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))


def _average(flat: Tensor) -> None:
    dist.all_reduce(flat.div_(dist.get_world_size()))


def average_gradients(weights: list[Tensor]) -> None:
    """After a backward pass, where DDP cannot do it during one. What no rank used keeps no gradient."""
    if not weights:
        return
    used = torch.tensor([float(each.grad is not None) for each in weights], device=weights[0].device)
    dist.all_reduce(used)
    dense = []
    for weight, users in zip(weights, used.tolist(), strict=True):
        if users and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if weight.grad is not None and weight.grad.is_sparse:
            whole = weight.grad.to_dense()
            _average(whole)
            weight.grad = whole.to_sparse(weight.grad.sparse_dim())
        elif weight.grad is not None:
            dense.append(weight.grad)
    in_buckets(dense, _average)


class Family:
    """A model as the notebook knows it. Ranks may use different parts of it in one step."""

    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)
        self.weights: list[Tensor] = list(model.parameters())
        self.has_sparse_gradients = any(getattr(each, "sparse", False) is True for each in model.modules())
        self._buffer_names = {name for name, _ in model.named_buffers()} & model.state_dict().keys()

    def buffers(self) -> list[Tensor]:
        """Those that are part of its state. The rest are caches, which may differ even in shape."""
        model = self.model() if self._buffer_names else None
        return [each for name, each in model.named_buffers() if name in self._buffer_names] if model else []


class Strategy(Part):
    gathers = False  # whether every rank has to take part in collecting the results

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.before_sharing = Event[[]]()  # a backward pass is about to need every rank
        self.shared_pass = Event[[Graph]]()  # such a pass starts, be its weights whole or sharded
        self.families: list[Family] = []  # those in the current backward pass
        self._family_of: dict[int, Family] = {}  # by weight id
        self._loose: dict[int, Tensor] = {}  # weights that are in no module
        self._ordered: list[Family] = []  # the same order on every rank
        self._equalised: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._numbered: list[weakref.ref[Tensor]] = []  # the same, in an order that all ranks share
        self._own_ddp: set[int] = set()
        run.events.model.listen(self._note_own_ddp)
        run.events.update.listen(self._catch_up)

    def _note_own_ddp(self, module: nn.Module, model: Any) -> None:
        for each in module.modules():
            if isinstance(each, DistributedDataParallel):
                self._own_ddp.update(map(id, each.parameters()))

    def find_loose_weights(self, variables: Mapping[str, Any]) -> None:
        """Plain tensors that need gradients. Those made after a batch arrives are inputs, not weights."""
        for value in variables.values():
            members = value.values() if type(value) is dict else value if type(value) is list else [value]
            for each in members:
                if type(each) is Tensor and each.requires_grad and each.is_leaf:
                    self._loose[id(each)] = each

    def _catch_up(self, optimizer: Optimizer) -> None:
        """A plain tensor may show itself as a weight only when an optimizer steps it."""
        missed = [
            each for each in weights_of(optimizer) if type(each) is Tensor and id(each) not in self._loose
        ]
        if missed:
            self._loose.update({id(each): each for each in missed})
            average_gradients(missed)

    def replicated_weights(self, call: BackwardCall, graph: Graph) -> list[Tensor]:
        """The weights, whole on each rank, whose gradients this pass may fill on any of them."""
        gathered = {key for model in sharded_models() for key in model.gathered}
        leaves = [leaf for leaf in call.inputs if isinstance(leaf, Tensor)] or graph.leaves
        if hides_leaves(graph):
            leaves = leaves + [
                each for model in self.run.models.with_weights() for each in model.parameters()
            ]
        leaves = [leaf for leaf in leaves if id(leaf) not in self._own_ddp]
        reached = len(leaves)
        leaves = [leaf for leaf in leaves if id(leaf) not in gathered and not is_sharded(leaf)]
        unknown = [each for each in leaves if id(each) not in self._family_of and id(each) not in self._loose]
        if any(isinstance(each, nn.Parameter) for each in unknown):
            self._find_families(unknown)
        families = {id(family): family for leaf in leaves if (family := self._family_of.get(id(leaf)))}
        self.families = [each for each in self._ordered if id(each) in families] if families else []
        found = [each for family in self.families for each in family.weights]
        used = set(map(id, leaves))
        found += [each for key, each in self._loose.items() if key in used]
        weights = list({id(w): w for w in found if w.requires_grad and not is_sharded(w)}.values())
        if weights:
            self.before_sharing()
        if weights or len(leaves) < reached:
            self.shared_pass(graph)
        self._equalise(weights)
        return weights

    def _find_families(self, unknown: list[Tensor]) -> None:
        models = self.run.models
        owners = [
            *models.in_variables().values(),
            *(models.place(each).owner for each in models.with_weights()),
        ]
        families = [Family(owner) for owner in {id(owner): owner for owner in owners}.values()]
        self._ordered = sorted(families, key=lambda family: -len(family.weights))
        self._family_of = {id(each): family for family in reversed(self._ordered) for each in family.weights}
        for leaf in unknown:
            if isinstance(leaf, nn.Parameter) and id(leaf) not in self._family_of:
                self._loose[id(leaf)] = leaf

    def _equalise(self, weights: list[Tensor]) -> None:
        """Once for each weight, in case it was made from numbers that differ between ranks."""
        new = [each for each in weights if id(each) not in self._equalised]
        if not new:
            return
        self._equalised.update({id(each): each for each in new})
        self._numbered += map(weakref.ref, new)
        with self.run.working():
            copy_from_first_rank(new)

    def share_buffers(self) -> None:
        """As in DDP, rank 0's running statistics count, so that every rank evaluates the same model."""
        copy_from_first_rank([buffer for family in self.families for buffer in family.buffers()])

    def fingerprint(self) -> list[float]:
        """Equal on all ranks, unless their weights have drifted apart."""
        weights = (reference() for reference in self._numbered)
        return [math.nan if each is None else each.detach().abs().sum().item() for each in weights]

    def finish(self) -> None:
        """On every rank, after the cell: make its models and optimizers plain again."""

    def whole(self, tensor: Tensor) -> Tensor:
        """A tensor as the kernel should get it."""
        return tensor
