"""What DDP, FSDP2 and DeepSpeed keep to themselves."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.autograd import Graph, function_class
from amp_nb.compat.features import Feature, private, require

_FSDP = "torch.distributed.fsdp._fully_shard"
PRIVATE_NAMES = {
    Feature.PROCESSES: (
        "torch.distributed.algorithms.join._JoinConfig.enable",
        "torch.distributed.algorithms.join.Joinable()._join_config",
        "torch.autograd.function.FunctionMeta()._forward_cls",
    ),
    Feature.FSDP: (
        "torch.distributed._composable_state._module_state_mapping",
        f"{_FSDP}._fsdp_state.FSDPState()._is_root",
        f"{_FSDP}._fsdp_state.FSDPState()._state_ctx",
        f"{_FSDP}._fsdp_state.FSDPState()._fsdp_param_group",
        f"{_FSDP}._fsdp_state.FSDPStateContext().all_states",
        f"{_FSDP}._fsdp_param_group.FSDPParamGroup().fsdp_params",
        f"{_FSDP}._fsdp_param_group.FSDPParamGroup().reduce_grads",
        f"{_FSDP}._fsdp_param_group.FSDPParamGroup().all_reduce_grads",
        f"{_FSDP}._fsdp_param.FSDPParam().sharded_param",
        f"{_FSDP}._fsdp_param.FSDPParam()._unsharded_param",
    ),
}


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def allows_uneven_inputs(ddp: Any) -> bool:
    """Under `join()`, a rank that ran out of data answers DDP's own collectives and no others."""
    require(Feature.PROCESSES)
    return ddp._join_config.enable


@dataclass(slots=True)
class ShardedModel:
    """One FSDP2 root. Autograd sees the gathered weights, and their gradients end up on the shards."""

    shards: list[Tensor]
    gathered: set[int]  # by id
    reduces: bool  # false while gradients accumulate with no communication


def has_sharded_a_model() -> bool:
    """`fully_shard` gives each module a new class, which derives from FSDPModule."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and bool(fsdp.FSDPModule.__subclasses__())


def sharded_models() -> Iterator[ShardedModel]:
    """Those that have run a forward pass."""
    if not has_sharded_a_model():
        return
    require(Feature.FSDP)
    state_type = private(f"{_FSDP}._fsdp_state.FSDPState")
    for reference in list(private("torch.distributed._composable_state._module_state_mapping").values()):
        root = reference()
        if not (isinstance(root, state_type) and root._is_root):
            continue
        groups = [group for state in root._state_ctx.all_states for group in _parameter_groups(state)]
        weights = [weight for group in groups for weight in group.fsdp_params]
        yield ShardedModel(
            [weight.sharded_param for weight in weights if weight.sharded_param.requires_grad],
            {id(weight._unsharded_param) for weight in weights if hasattr(weight, "_unsharded_param")},
            all(group.reduce_grads and group.all_reduce_grads for group in groups),
        )


def _parameter_groups(state: Any) -> list[Any]:
    """Newer releases have a list of groups, and refuse to give the single one if there are several."""
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group])) if groups is None else groups


def hides_leaves(graph: Graph) -> bool:
    """A re-entrant checkpoint reaches its weights in a backward pass of its own."""
    return any("Checkpoint" in function_class(node).__name__ for node in graph.functions)


def zero_fragment(weight: Tensor) -> tuple[slice, slice] | None:
    """Which elements of a weight this rank's ZeRO partition holds, and where in that partition."""
    mapping = weight._hp_mapping  # type: ignore[attr-defined]
    if mapping is None:
        return None
    inside, partition = mapping.lp_fragment_address, mapping.hp_fragment_address
    return (
        slice(inside.start, inside.start + inside.numel),
        slice(partition.start, partition.start + partition.numel),
    )


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. Importing that class takes a second, so this does not."""
    return isinstance(tensor, torch.Tensor) and hasattr(type(tensor), "device_mesh")
