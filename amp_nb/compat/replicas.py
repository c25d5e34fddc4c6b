"""Recognises the copies of a module that nn.DataParallel makes for each call."""

from torch import nn

from amp_nb.compat.features import Feature

PRIVATE_NAMES = {Feature.CORE: ("torch.nn.Module()._state_dict_hooks", "torch.nn.Module()._is_replica")}


def identity(module: nn.Module) -> object:
    """An object that a module shares with its replicas and with no other module, not even a deep copy."""
    return module._state_dict_hooks


def is_replica(module: nn.Module) -> bool:
    return vars(module).get("_is_replica", False)
