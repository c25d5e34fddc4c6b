"""Silences the hooks of a model, and swaps its parameters, for the length of a replay."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from amp_nb.compat.features import Feature

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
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
    """The caller restores the modules' attributes. Pruning and weight_norm compute a weight, so they stay."""
    for attributes in map(vars, model.modules()):
        for name in _HOOKS:
            if hooks := attributes[name]:
                needed = ((k, h) for k, h in hooks.items() if type(h).__module__.startswith("torch.nn.utils"))
                attributes[name] = type(hooks)(needed)
    for name in _HOOKS:
        if hooks := getattr(torch_module, f"_global{name}"):
            stack.callback(setattr, torch_module, f"_global{name}", hooks)
            setattr(torch_module, f"_global{name}", type(hooks)())


def swap_parameters(model: nn.Module, stand_in: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """The caller restores the modules' attributes."""
    for attributes in map(vars, model.modules()):
        if parameters := attributes["_parameters"]:
            attributes["_parameters"] = {k: v if v is None else stand_in(v) for k, v in parameters.items()}


def swap_buffers(model: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> None:
    """The caller restores the modules' attributes."""
    for attributes in map(vars, model.modules()):
        if buffers := attributes["_buffers"]:
            attributes["_buffers"] = {k: v if v is None else stand_in(v) for k, v in buffers.items()}


def declared_fp32_names(module: nn.Module) -> set[str]:
    """The layers that a transformers model itself lists as too fragile for 16 bits."""
    lists = (
        getattr(module, name, None) for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    )
    return {name for names in lists for name in names or ()}
