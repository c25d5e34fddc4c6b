"""The private dictionaries and marks of a module."""

from typing import Any

from torch import Tensor, nn

from amp_nb.compat.features import Feature

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
PRIVATE_NAMES = {
    Feature.CORE: tuple(
        f"torch.nn.Module().{name}"
        for name in ("_buffers", "_parameters", "_forward_hooks", "_forward_pre_hooks")
    ),
    Feature.RECOMPUTE: (
        "torch.nn.modules.module._global_forward_hooks",
        "torch.nn.modules.module._global_forward_pre_hooks",
        "torch._C._autograd._top_saved_tensors_default_hooks",
        *(f"torch.nn.Module().{name}" for name in ("_buffers", "_parameters", *_HOOKS)),
    ),
}


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def count_parameter_hooks() -> int:
    return len(getattr(nn.modules.module, "_global_parameter_registration_hooks", ()))


def has_own_weights(module: nn.Module) -> bool:
    return bool(module._parameters)


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def state_dictionaries(module: nn.Module) -> list[dict[Any, Any]]:
    """Where it keeps all that a call looks up."""
    return [
        vars(module),
        module._parameters,
        module._buffers,
        module._forward_hooks,
        module._forward_pre_hooks,
    ]


def is_sharded(module: nn.Module) -> bool:
    """Then FSDP swaps its parameters itself, between the passes."""
    return "_is_fsdp_managed_module" in vars(module)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(name) for name in _HOOKS) or has_global_hooks()
