"""Where a module keeps its tensors and hooks, and where autograd keeps the facts that a diagnosis needs."""

from operator import attrgetter

import torch

from amp_nb.compat.features import Feature, private

PRIVATE_NAMES = {
    Feature.CORE: (
        "torch.Tensor._base",
        "torch.nn.Module._call_impl",
        "torch.nn.Module._compiled_call_impl",
        "torch.nn.Module()._modules",
        "torch.nn.Module()._parameters",
        "torch.nn.Module()._buffers",
        "torch.nn.Module()._forward_hooks",
        "torch.nn.Module()._backward_hooks",
        "torch.nn.Module()._backward_pre_hooks",
    ),
    Feature.DIAGNOSIS: ("torch._C._current_autograd_node",),
    Feature.SHORTCUTS: ("torch.nn.Module._wrapped_call_impl",),
}


# A module's `__call__` only chooses between these two.
TORCHS_CALL = private("torch.nn.Module._wrapped_call_impl")
call_of, compiled_call_of = attrgetter("_call_impl"), attrgetter("_compiled_call_impl")
parameters_of, children_of = attrgetter("_parameters"), attrgetter("_modules")  # its own, by name
BASE_GETTER = private("torch.Tensor._base.__get__")  # as `__torch_function__` is shown it


def modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Each of `model.modules()`, outer ones first. It is several times as fast, as it spells out no paths."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def weights_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """Its parameters, as quickly. One that is tied comes more than once."""
    return [x for module in modules_of(model) for x in module._parameters.values() if x is not None]


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def running_node_number() -> int | None:
    """The sequence number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, without its children's. Not through getattr: a parametrized weight is computed."""
    both = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in both if tensor is not None}
