"""Silences the hooks of a model, and swaps its parameters, for the length of a replay."""

from contextlib import ExitStack

from torch import nn
from torch.nn.modules import module as torch_module

from amp_nb.compat.features import Feature

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PART_OF_A_MODEL = ("torch.nn.utils", "transformers.", "peft.")
PRIVATE_NAMES = {
    Feature.DIAGNOSIS: (
        *(f"torch.nn.Module().{name}" for name in (*_HOOKS, "_parameters")),
        "torch.nn.modules.module._global_forward_hooks",
        "torch.nn.modules.module._global_forward_pre_hooks",
        "torch.nn.modules.module._global_backward_hooks",
        "torch.nn.modules.module._global_backward_pre_hooks",
    )
}


def mute_hooks(model: nn.Module, stack: ExitStack) -> None:
    """Those stay that compute a weight, as pruning's does, or collect a part of the model's output."""
    for attributes in map(vars, model.modules()):
        for name in _HOOKS:
            if hooks := attributes[name]:
                needed = (each for each in hooks.items() if _home_of(each[1]).startswith(_PART_OF_A_MODEL))
                stack.callback(attributes.__setitem__, name, hooks)
                attributes[name] = type(hooks)(needed)
    for name in _HOOKS:
        if hooks := getattr(torch_module, f"_global{name}"):
            stack.callback(setattr, torch_module, f"_global{name}", hooks)
            setattr(torch_module, f"_global{name}", type(hooks)())


def _home_of(hook: object) -> str:
    return str(getattr(hook, "__module__", ""))


def lend_parameters(model: nn.Module, stack: ExitStack) -> None:
    """Stand-ins that share the weights' memory, so that no hook or .grad of the real ones is touched."""
    stand_ins: dict[int, nn.Parameter] = {}
    for parameters in (each._parameters for each in model.modules()):
        for name, weight in parameters.items():
            if type(weight) is nn.Parameter and weight.requires_grad:
                stack.callback(parameters.__setitem__, name, weight)
                parameters[name] = stand_ins.setdefault(id(weight), nn.Parameter(weight.data))
