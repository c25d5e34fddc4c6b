"""FSDP2: a model is sharded in place when it first runs with gradients, and is plain again afterwards."""

import gc
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from amp_nb.compat.compiler import unwrapped
from amp_nb.compat.patches import instead_of
from amp_nb.compat.stack import module_of
from amp_nb.core.context import Context
from amp_nb.core.events import Phase
from amp_nb.distributed.ddp import Ddp
from amp_nb.distributed.strategy import Family, copy_from_first_rank
from amp_nb.precision.cures import carried_cures
from amp_nb.state.optimizer_state import weights_of

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # they have no forward


def _shard_loaded(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A checkpoint holds whole tensors. Each rank cuts out its own part, and waits for no other."""
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(weight, DTensor) and isinstance(value, Tensor) and not isinstance(value, DTensor):
            state[prefix + name] = distribute_tensor(
                value.detach(), weight.device_mesh, weight.placements, src_data_rank=None
            )


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of lists and sequences: each is called once, and gathered only for that call."""
    for child in module.children():
        if isinstance(module, (nn.Sequential, *_LISTS)) and not isinstance(child, _LISTS):
            yield child
        else:
            yield from _blocks(child)


def _needs_fp32_weights(module: nn.Module, device: str) -> bool:
    """Autocast leaves normalisation alone, except on CUDA where it keeps no running statistics."""
    return "Norm" in type(module).__name__ and (device != "cuda" or hasattr(module, "running_mean"))


def _slots(module: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter]]:
    return [
        (owner, name, weight)
        for owner in module.modules()
        for name, weight in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]


class Fsdp(Ddp):
    """Weights that FSDP2 does not take, such as those in no module, stay whole and go through DDP."""

    gathers = True

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._mesh = init_device_mesh(run.plan.device, (dist.get_world_size(),))
        self._home = torch.device("cpu")  # where the kernel gets the gathered tensors
        self._plain: list[tuple[nn.Module, type, set[str]]] = []
        self._weights: list[tuple[Tensor, Any]] = []  # each as the cell made it, and its shard
        self._sharded: list[Family] = []
        self._seen: set[int] = set()
        self._load_hooks = ExitStack()
        run.events.forward.listen(self._forward, Phase.DEVICE)
        run.events.update.listen(self._shard_state)

    @instead_of(DTensor, "item", "__float__", "__int__", "__bool__", "__format__")
    def _read(self, read: Callable[..., Any], tensor: Any, *args: Any) -> Any:
        """A DTensor's sum or norm is only this rank's part of it until it is gathered, and torch returns that."""
        package = module_of(sys._getframe(2)).partition(".")[0]
        is_partial = package not in ("torch", "amp_nb") and any(
            each.is_partial() for each in tensor.placements
        )
        return read(tensor.detach().full_tensor() if is_partial else tensor, *args)

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if isinstance(module, FSDPModule):
            self.before_sharing()
        if id(module) in self._seen or not torch.is_grad_enabled():
            return
        model = unwrapped(module)
        weights = list(model.parameters())
        if not any(weight.requires_grad for weight in weights) or any(map(nn.parameter.is_lazy, weights)):
            return
        self._seen.add(id(module))
        place = self.run.models.place(model)
        if any(isinstance(each, FSDPModule) for each in model.modules()):
            return
        if place.path or any(weight.ndim == 0 for weight in weights):
            cause = "is called in parts" if place.path else "has a weight with no dimensions"
            self.run.findings.warn(
                "model-not-sharded",
                f"{place.variable} {cause}, so it is not sharded and trains as under ddp. "
                "Call the model as a whole, and give each weight at least one dimension.",
                place.variable,
            )
            return
        with self.run.working():
            self._shard(model)
        self.run.findings.withdraw("model-on-cpu")  # FSDP2 has moved the shards

    def _shard(self, model: nn.Module) -> None:
        plan, slots = self.run.plan, _slots(model)
        self._home = slots[0][2].device
        self._plain += [(each, type(each), set(vars(each))) for each in model.modules()]
        self._sharded.append(Family(model))
        for weight in model.parameters():  # one at a time, since the whole model may not fit on the device
            on_device = weight.data.to(plan.device)
            copy_from_first_rank([on_device])
            weight.data.copy_(on_device)
        self._shard_units(model)
        for owner in dict.fromkeys(owner for owner, _, _ in slots):
            self._load_hooks.enter_context(owner.register_load_state_dict_pre_hook(_shard_loaded))
        pairs = {id(weight): (weight, getattr(owner, name)) for owner, name, weight in slots}.values()
        self._weights += pairs
        _replace_everywhere({id(plain): shard for plain, shard in pairs})
        for plain, shard in pairs:
            if plain.grad is not None:
                shard.grad = distribute_tensor(plain.grad, shard.device_mesh, shard.placements)
            plain.grad, plain.data = None, plain.new_empty(0)

    def _gathered_dtype(self, model: nn.Module) -> torch.dtype | None:
        """None leaves the weights in fp32, which a module that is kept in fp32 needs."""
        plan, request = self.run.plan, self.run.plan.request
        is_cured = request.heal and carried_cures(model, plan.policy.compute)
        keeps_fp32 = request.keep_fp32 or request.fp32_ops or is_cured
        return self.run.dtype if plan.autocast and not plan.emulate and not keeps_fp32 else None

    def _shard_units(self, model: nn.Module) -> None:
        """A unit is a module whose weights are gathered together. Tied weights stay with the model itself."""
        lowered, device = self._gathered_dtype(model), self.run.plan.device
        # Autocast sees to the inputs. Gradients are reduced in fp32, where a sum of fp16 cannot overflow.
        policy = MixedPrecisionPolicy(lowered, torch.float32 if lowered else None, cast_forward_inputs=False)
        in_fp32 = MixedPrecisionPolicy(cast_forward_inputs=False)
        uses = Counter(id(weight) for _, _, weight in _slots(model))
        options: dict[str, Any] = {"mesh": self._mesh, "reshard_after_forward": True}
        norms = [each for each in model.modules() if lowered and _needs_fp32_weights(each, device)]
        for unit in dict.fromkeys([*reversed(norms), *_blocks(model)]):
            own = [id(weight) for weight in unit.parameters()]
            is_tied = any(uses[key] > 1 for key in own)
            if own and not is_tied and unit is not model and not isinstance(unit, FSDPModule):
                fully_shard(unit, mp_policy=in_fp32 if unit in norms else policy, **options)
        fully_shard(model, mp_policy=policy, **options)

    def _shard_state(self, optimizer: Optimizer) -> None:
        """Momentum and the like, from an earlier cell or a checkpoint."""
        for weight in weights_of(optimizer):
            state = optimizer.state.get(weight, {})
            for name, value in state.items():
                if isinstance(weight, DTensor) and type(value) is Tensor and value.shape == weight.shape:
                    state[name] = distribute_tensor(value, weight.device_mesh, weight.placements)

    def share_buffers(self) -> None:
        self.families = [*self.families, *self._sharded]
        super().share_buffers()

    def revise(self, fields: dict[str, Any]) -> None:
        """FSDP2 renames the classes of the modules that it takes."""
        records = fields.get("modules", ())
        fields["modules"] = tuple(replace(each, type=each.type.removeprefix("FSDP")) for each in records)

    def finish(self) -> None:
        self._load_hooks.close()
        for module, _, _ in self._plain:
            if isinstance(module, FSDPModule):
                module.reshard()
        for plain, shard in self._weights:
            plain.data = self.whole(shard.detach())
            plain.grad = None if shard.grad is None else self.whole(shard.grad)
            plain.requires_grad_(shard.requires_grad)
        _replace_everywhere({id(shard): plain for plain, shard in self._weights})
        for module, kind, names in self._plain:
            module.__class__ = kind
            for name in vars(module).keys() - names:
                if "fsdp" in name or name.startswith("__composable"):
                    del vars(module)[name]
            _remove_fsdp_hooks(module)
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self._home))

    def whole(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        data = tensor.full_tensor().detach().to(self._home)
        return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _remove_fsdp_hooks(module: nn.Module) -> None:
    tables = [table for name, table in vars(module).items() if "hooks" in name and isinstance(table, dict)]
    ours = [
        key
        for table in tables
        for key, hook in table.items()
        if str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
    ]
    for table in tables:
        for key in ours:
            table.pop(key, None)


def _replace_everywhere(replacements: dict[int, Tensor]) -> None:
    """FSDP2 makes new Parameter objects, while optimizers and the cell's own lists hold the old ones."""
    old = set(replacements)
    for holder in gc.get_objects():
        if type(holder) is list and not old.isdisjoint(map(id, holder)):
            holder[:] = [replacements.get(id(each), each) for each in holder]
        elif type(holder) in (dict, defaultdict, OrderedDict):
            if not old.isdisjoint(map(id, holder.values())):
                holder.update({k: replacements[id(v)] for k, v in holder.items() if id(v) in old})
            if not old.isdisjoint(map(id, holder)):
                items = [(replacements.get(id(key), key), value) for key, value in holder.items()]
                holder.clear()
                holder.update(items)
