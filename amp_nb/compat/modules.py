"""Where a module keeps its tensors, its children and its hooks."""

from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from amp_nb.compat.autograd import gradient_hooks, post_accumulate_hooks
from amp_nb.compat.features import Feature, private

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOKS = (*_FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")
_OWN = ("_modules", "_parameters", "_buffers", "_state_dict_hooks", "_is_replica", *_HOOKS)
_GLOBAL_HOOKS = tuple(f"torch.nn.modules.module._global{name}" for name in _HOOKS)
PRIVATE_NAMES = {
    Feature.CORE: (
        "torch.nn.Module._call_impl",
        "torch.nn.Module._compiled_call_impl",
        *(f"torch.nn.Module().{name}" for name in _OWN),
    ),
    Feature.DIAGNOSIS: _GLOBAL_HOOKS,
    Feature.RECOMPUTE: _GLOBAL_HOOKS,
    Feature.SHORTCUTS: ("torch.nn.Module._wrapped_call_impl",),
}
_PART_OF_A_MODEL = ("torch.nn.utils", "transformers.", "peft.")

MODULE_CALL = "_call_impl"  # the name of the frame through which a module is called
TORCHS_CALL = private("torch.nn.Module._wrapped_call_impl")  # it only chooses between the next two
call_of, compiled_call_of = attrgetter("_call_impl"), attrgetter("_compiled_call_impl")
# A module's own, by name.
parameters_of, buffers_of, children_of = map(attrgetter, ("_parameters", "_buffers", "_modules"))
# An object that it shares with the replicas that nn.DataParallel makes of it, and not even with a deep copy.
identity = attrgetter("_state_dict_hooks")


def is_replica(module: nn.Module) -> bool:
    return vars(module).get("_is_replica", False)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Then FSDP swaps its parameters itself, between the passes."""
    return "_is_fsdp_managed_module" in vars(module)


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Each of `model.modules()`, outer ones first. It is several times as fast, as it spells out no paths."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def weights_in(model: nn.Module) -> list[Tensor]:
    """Its parameters, as quickly. One that is tied comes more than once."""
    return [x for module in modules_of(model) for x in module._parameters.values() if x is not None]


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def has_lazy_weights(module: nn.Module) -> bool:
    """Its first call makes them."""
    return any(map(nn.parameter.is_lazy, weights_in(module)))


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, without its children's. Not through getattr: a parametrized weight is computed."""
    both = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in both if tensor is not None}


def state_dictionaries(module: nn.Module) -> list[dict[Any, Any]]:
    """Where it keeps all that a call looks up."""
    return [vars(module), *(getattr(module, name) for name in ("_parameters", "_buffers", *_FORWARD_HOOKS))]


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{name}") for name in _FORWARD_HOOKS)


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(name) for name in _HOOKS) or has_global_hooks()


def has_gradient_hooks(target: object) -> bool:
    """Of a tensor; or of a module and its own parameters, but not its children."""
    if isinstance(target, nn.Module):
        has_own = bool(target._backward_hooks or target._backward_pre_hooks)
        return has_own or any(map(has_gradient_hooks, target.parameters(recurse=False)))
    return isinstance(target, Tensor) and bool(gradient_hooks(target) or post_accumulate_hooks(target))


def mute_hooks(model: nn.Module, stack: ExitStack) -> None:
    """Those stay that compute a weight, as pruning's does, or collect a part of the model's output."""
    places = [(vars(each), name) for each in model.modules() for name in _HOOKS]
    for home, name in (*places, *((vars(nn.modules.module), f"_global{name}") for name in _HOOKS)):
        if hooks := home[name]:
            stack.callback(home.__setitem__, name, hooks)
            home[name] = type(hooks)((key, hook) for key, hook in hooks.items() if _is_part_of_a_model(hook))


def _is_part_of_a_model(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_PART_OF_A_MODEL)


def lend_parameters(model: nn.Module, stack: ExitStack) -> None:
    """Stand-ins that share the weights' memory, so that no hook or .grad of the real ones is touched."""
    stand_ins: dict[int, nn.Parameter] = {}
    for parameters in (each._parameters for each in model.modules()):
        for name, weight in parameters.items():
            if type(weight) is nn.Parameter and weight.requires_grad:
                stack.callback(parameters.__setitem__, name, weight)
                parameters[name] = stand_ins.setdefault(id(weight), nn.Parameter(weight.data))
