"""The dispatcher, as far as --emulate and the op view need it."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from amp_nb.compat.features import Feature
from amp_nb.compat.patches import Setting

_KERNELS = (
    "torch._C._dispatch_keyset_full_after",
    "torch._C._dispatch_library",
    "torch._C._parse_dispatch_key",
    "torch.ops.aten.full.default._handle.redispatch_boxed",
    "torch.ops.aten.full.default._schema",
)
_AUTOCAST_RULES = (
    "torch._C._dispatch_has_kernel_for_dispatch_key",
    "torch._C._get_privateuse1_backend_name",
    "torch._C._parse_dispatch_key",
)
PRIVATE_NAMES = {
    Feature.CORE: ("torch.nn.Module._call_impl", "torch._C._autograd._top_saved_tensors_default_hooks"),
    Feature.EMULATION: _KERNELS,
    Feature.OP_VIEW: _AUTOCAST_RULES,
}

_C: Any = torch._C
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Keys = Any

# The name of the frame through which a module is called, and so the one that its hooks apply to.
MODULE_CALL = "_call_impl"


def backend_key(device: str) -> str:
    return "PrivateUse1" if device == _C._get_privateuse1_backend_name() else device.upper()


def autocast_key(device: str) -> str | None:
    name = f"Autocast{backend_key(device)}"
    return None if _C._parse_dispatch_key(name) is None else name


def has_autocast_rule(op: Any, device: str) -> bool:
    key = autocast_key(device)
    try:
        return key is not None and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    except RuntimeError:  # an op that the dispatcher does not know
        return False


class Op:
    """One overload of an aten op, seen from a kernel on one dispatch key."""

    def __init__(self, overload: Any, key: str) -> None:
        schema = overload._schema
        self.name: str = schema.name.removeprefix("aten::")
        self.full_name: str = f"{self.name}.{schema.overload_name}".rstrip(".")
        self.key = _C._parse_dispatch_key(key)
        self._redispatch = overload._handle.redispatch_boxed
        self._later_keys = _C._dispatch_keyset_full_after(self.key)

    @classmethod
    def find(cls, full_name: str, key: str) -> "Op | None":
        """None if this release of torch has no such op."""
        name, _, variant = full_name.partition(".")
        overload = getattr(getattr(torch.ops.aten, name, None), variant or "default", None)
        return None if overload is None else cls(overload, key)

    def resume(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        """Go on as if the kernel were not there: autocast still applies to the ops that this one calls."""
        return self._redispatch(keys & self._later_keys, *args, **kwargs)


class Registry:
    """Kernels that can be taken out again. torch.library.Library would leave a finalizer at each use."""

    in_use: ClassVar[set["Registry"]] = set()

    def __init__(self) -> None:
        self._library = _C._dispatch_library("IMPL", "aten", "", __file__, 0)

    def add(self, kernels: Iterable[tuple[Op, Callable[..., Any]]]) -> None:
        Registry.in_use.add(self)
        for op, kernel in kernels:
            self._library.impl(op.full_name, op.key, kernel, True)

    def clear(self) -> None:
        self._library.reset()
        Registry.in_use.discard(self)


_KERNELS_SETTING = Setting("dispatcher kernels, for `--emulate`", lambda: len(Registry.in_use))


def may_be_recomputed() -> bool:
    """True inside activation checkpointing, where a second pass must give the dtypes of the first."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None
