"""The dispatcher, as far as --emulate and the op view need it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from amp_nb.compat.features import Feature

_KERNELS = (
    "torch._C._dispatch_keyset_full_after",
    "torch._C._dispatch_library",
    "torch._C._parse_dispatch_key",
    "torch.ops.aten.full.default._handle.redispatch_boxed",
)
_AUTOCAST_RULES = (
    "torch._C._dispatch_has_kernel_for_dispatch_key",
    "torch._C._get_privateuse1_backend_name",
    "torch._C._parse_dispatch_key",
)
PRIVATE_NAMES = {
    Feature.EMULATION: _KERNELS,
    Feature.OP_VIEW: (*_AUTOCAST_RULES, "torch.ops.aten.relu.default._schema"),
}

_C: Any = torch._C


def allocates(op: Any) -> bool:
    """False for a view and for an op that works in place."""
    shares_memory = any(result.alias_info is not None for result in op._schema.returns)
    return not shares_memory and op.overloadpacket.__name__ != "_unsafe_view"


def has_autocast_rule(op: Any, device: str) -> bool:
    key = "Autocast" + ("PrivateUse1" if device == _C._get_privateuse1_backend_name() else device.upper())
    try:
        return _C._parse_dispatch_key(key) is not None and _C._dispatch_has_kernel_for_dispatch_key(
            op.name(), key
        )
    except RuntimeError:  # an op that the dispatcher does not know
        return False


def add_kernels(stack: ExitStack, kernels: Mapping[str, Callable[..., Any]]) -> None:
    """Each lies below autocast and autograd, and is called as `kernel(original, *args, **kwargs)`.

    torch.library.Library would leave a finalizer at each use.
    """
    library = _C._dispatch_library("IMPL", "aten", "", __file__, 0)
    key = _C._parse_dispatch_key("BackendSelect")
    stack.callback(library.reset)
    later = _C._dispatch_keyset_full_after(key)
    for name, kernel in kernels.items():
        if op := getattr(torch.ops.aten, name, None):
            library.impl(name, key, partial(_call, kernel, op.default._handle.redispatch_boxed, later), True)


def _call(
    kernel: Callable[..., Any], original: Any, later: Any, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return kernel(partial(original, keys & later), *args, **kwargs)
