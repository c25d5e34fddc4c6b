"""Every call into torch_xla. Importing this imports it, which patches torch for good."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.debug import metrics

from amp_nb.compat.patches import Patch

_C: Any = torch_xla._XLAC
_SOURCE_PLACE = re.compile(r' source_file="[^"]*" source_line=[0-9]+|op_type="[^"]*" ')


def is_xla(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def is_started() -> bool:
    return _C._xla_runtime_is_initialized()


@cache
def start() -> tuple[str, ...]:
    """The real devices, such as TPU:0. Unlike `torch_xla.device()`, this leaves SPMD open to choose."""
    return tuple(_C._xla_get_all_runtime_devices())


def hardware() -> str:
    """TPU or CPU. `runtime.device_type()` only echoes the environment."""
    return start()[0].partition(":")[0]


def device_count() -> int:
    return len(start())


def is_in_use() -> bool:
    """Whether a device or a tensor has been asked for, after which switching SPMD on would crash."""
    return _C._xla_get_spmd_config_is_locked()


def is_spmd() -> bool:
    return xr.is_spmd()


def use_spmd() -> None:
    xr.use_spmd()


def default_index() -> int:
    return torch_xla.device().index if is_in_use() else 0


def set_default_index(index: int) -> None:
    torch_xla.device(index)


@cache
def backward_works() -> bool:
    """Autograd counts devices once, at the first backward pass, and XLA has none until it starts."""
    with torch.inference_mode(False), torch.enable_grad():
        # In bfloat16 and with its own seed, because a float32 tensor would settle XLA_USE_BF16.
        leaf = torch.ones((), dtype=torch.bfloat16).to("xla").requires_grad_()
        try:
            with torch.autograd.set_multithreading_enabled(True):
                leaf.backward(leaf.detach())
        except RuntimeError as error:
            if "device_ready_queues_" not in str(error):
                raise
            return False
    return True


@cache
def bf16_flag() -> str | None:
    """The flag under which float32 tensors really hold bf16. Asking settles it, as any first tensor does."""

    def holds_bf16(dtype: torch.dtype) -> bool:
        with torch.inference_mode(False):
            return "bf16[" in hlo([torch.zeros(1, dtype=dtype).to("xla").neg()])

    if not holds_bf16(torch.float32):
        return None
    return "XLA_USE_BF16" if holds_bf16(torch.float64) else "XLA_DOWNCAST_BF16"


def matmul_precision() -> str:
    return torch_xla.backends.get_mat_mul_precision()


def seed() -> int:
    return xm.get_rng_state()


def set_seed(value: int) -> None:
    xm.set_rng_state(value)


def may_close_graph() -> bool:
    """False in eager mode, which has no graph, and inside `torch_xla.compile(full_graph=True)`."""
    return _C._get_allow_execution() and not _C._get_use_eager_mode()


def close_graph() -> None:
    torch_xla.sync(reset_scope=False)  # a profiler scope of the cell's may be open


def wait() -> None:
    """For the graphs already launched. `sync(wait=True)` returns before they finish."""
    xm.wait_device_ops()


def marks() -> int:
    return metrics.counter_value("MarkStep") or 0


def compiles() -> int:
    return metrics.counter_value("UncachedCompile") or 0


def launches() -> int:
    return compiles() + (metrics.counter_value("CachedCompile") or 0)


def fallbacks() -> dict[str, int]:
    """How often each op has run on the host. The one left out is only `.item()`."""
    ops = set(metrics.executed_fallback_ops()) - {"aten::_local_scalar_dense"}
    return {op.removeprefix("aten::"): metrics.counter_value(op) or 0 for op in ops}


def memory_info() -> dict[str, int]:
    """bytes_used, bytes_limit and peak_bytes_used, as far as the runtime keeps count."""
    if not is_in_use():  # asking for the device would rule out SPMD
        return {}
    try:
        return dict(xm.get_memory_info())
    except RuntimeError:
        return {}


def pending(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those whose value no launched graph computes."""
    ours = [tensor for tensor in tensors if is_xla(tensor)]
    needs = _C._check_tensor_need_materialization(ours)
    return [tensor for tensor, needed in zip(ours, needs, strict=True) if needed]


def buffers(tensors: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
    """Each distinct tensor that has its value on the device, with the address of that value. It waits."""
    distinct = {_C._xla_get_tensor_id(tensor): tensor for tensor in tensors if is_xla(tensor)}
    unready = set(map(id, pending(list(distinct.values()))))
    found = []
    wait()
    for tensor in distinct.values():
        with suppress(RuntimeError):  # an earlier cell has lost its buffer
            if id(tensor) not in unready:
                found.append((tensor, _C._get_tensors_handle([tensor])[0]))
    return found


def to_floats(scalars: Sequence[Tensor]) -> list[float]:
    """By plain transfers: stacking or casting on the device would compile a graph."""
    fetched = iter(_C._xla_get_cpu_tensors([scalar for scalar in scalars if is_xla(scalar)]))
    return [float(next(fetched) if is_xla(scalar) else scalar) for scalar in scalars]


def hlo(tensors: Sequence[Tensor]) -> str:
    """The graph that computes these tensors, before optimisation. It compiles nothing."""
    return _SOURCE_PLACE.sub("", _C._get_xla_tensors_hlo(list(tensors)))


_STEP_MARKER: Patch[str] = Patch(_C, "_xla_step_marker")


@_STEP_MARKER.stand_in
def _step_marker(*args: Any, **kwargs: Any) -> None:
    if _STEP_MARKER.owner is not None:
        kwargs["reset_scope"] = False  # a model's own sync() would raise inside the scope that names its ops
    _STEP_MARKER.original(*args, **kwargs)


@contextmanager
def named_ops(name: str) -> Iterator[None]:
    """Ops traced inside carry this name in the HLO. It slows tracing, so it is for sampled steps."""
    debugging, scope = _C._get_ir_debug(), None
    try:
        _C._set_ir_debug(True)
        scope = _C.profiler.scope_pusher(name)
        with ExitStack() as stack:
            if _STEP_MARKER.owner is None:  # otherwise an enclosing module has installed it
                _STEP_MARKER.install(stack, name)
            yield
    finally:
        del scope
        _C._set_ir_debug(debugging)


@contextmanager
def removed_names() -> Iterator[None]:
    """Lends back the functions that torch_xla has renamed and that ignite's metrics still call."""
    renamed = {
        "xrt_world_size": xr.world_size,
        "get_ordinal": xr.global_ordinal,
        "get_local_ordinal": xr.local_ordinal,
    }
    lent = {name: function for name, function in renamed.items() if not hasattr(xm, name)}
    try:
        vars(xm).update(lent)
        yield
    finally:
        for name in lent:
            vars(xm).pop(name, None)


@cache
def _batch_mesh() -> Any:
    from torch_xla.distributed import spmd

    return spmd.Mesh(list(range(device_count())), (device_count(),), ("batch",))


def shard_rows(tensor: Tensor) -> None:
    """Split the first dimension over all devices, unless the cell has chosen a split of its own."""
    from torch_xla.distributed import spmd

    if _C._get_xla_sharding_spec(tensor) in ("", "{replicated}"):
        spmd.mark_sharding(tensor, _batch_mesh(), ("batch", *[None] * (tensor.ndim - 1)))
