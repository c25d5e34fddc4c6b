"""The dispatcher and autograd nodes, as far as op repairs and the op view need them."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.compiler import jit_trace
from amp_nb.compat.features import Feature
from amp_nb.compat.patches import Setting

_KERNELS = (
    "torch._C.DispatchKeySet",
    "torch._C._dispatch_has_kernel_for_dispatch_key",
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
    Feature.OP_REPAIRS: (
        *_KERNELS,
        *_AUTOCAST_RULES,
        "torch._C.DispatchKey.CompositeExplicitAutograd",
        "torch._C._ExcludeDispatchKeyGuard",
        "torch._C._functions.AccumulateGrad._input_metadata",
        "torch._C._functions.CatBackward0._saved_dim",
        "torch.ops.aten.full.default._op_dk",
    ),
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
        self.has_kernel: bool = _C._dispatch_has_kernel_for_dispatch_key(f"aten::{self.full_name}", self.key)
        self._overload = overload
        self._redispatch = overload._handle.redispatch_boxed
        self._own_keys = _C.DispatchKeySet(self.key)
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

    def autocast_off(self) -> AbstractContextManager[None]:
        return _C._ExcludeDispatchKeyGuard(self._own_keys)

    def generic(self, args: Args, kwargs: Kwargs) -> Any:
        """Run the implementation that all devices share."""
        return self._overload._op_dk(_C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


class Registry:
    """Kernels that can be taken out again. torch.library.Library would leave a finalizer at each use."""

    _warned = False
    in_use: ClassVar[set["Registry"]] = set()

    def __init__(self) -> None:
        self._library = _C._dispatch_library("IMPL", "aten", "", __file__, 0)

    def add(self, kernels: Iterable[tuple[Op, Callable[..., Any]]]) -> None:
        register = self._library.impl
        Registry.in_use.add(self)
        for op, kernel in kernels:
            if op.has_kernel and (not Registry._warned or torch.is_warn_always_enabled()):
                # torch warns once about a replaced kernel. Filtering every time would make
                # the user's own once-only warnings repeat.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    register(op.full_name, op.key, kernel, True)
                Registry._warned = True
            else:
                register(op.full_name, op.key, kernel, True)

    def clear(self) -> None:
        self._library.reset()
        Registry.in_use.discard(self)


_KERNELS_SETTING = Setting("dispatcher kernels, for op repairs and `--emulate`", lambda: len(Registry.in_use))


def has_values(tensor: torch.Tensor) -> bool:
    """Whether a tensor can be read: it is not fake, traced, transformed or lazy."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.device.type not in ("xla", "meta")
        and not (under_torch_func() or jit_trace())
    )


def may_be_recomputed() -> bool:
    """True inside activation checkpointing, where a second pass must give the dtypes of the first."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def result_shape(node: Any) -> list[int]:
    """The shape of what a node's forward op returned."""
    return node._input_metadata[0].shape


def saved(node: Any, name: str) -> Any:
    """An argument of a node's forward op. Negative integers are stored as unsigned."""

    def signed(value: Any) -> Any:
        return value - 2**64 if isinstance(value, int) and value >= 2**63 else value

    value = getattr(node, f"_saved_{name}")
    return tuple(map(signed, value)) if isinstance(value, tuple) else signed(value)
