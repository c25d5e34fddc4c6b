"""Which `--env` values may be shown. Any variable that is not a known flag may hold a token or a password."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

Variables = tuple[tuple[str, str], ...]
HIDDEN = "***"

# Grouped by when torch_xla reads them, which it does only once.
XLA_AT_IMPORT = ("XLA_IR_DEBUG", "PT_XLA_DEBUG", "XLA_USE_EAGER_DEBUG_MODE", "TPU_LIBRARY_PATH")
XLA_AT_START = (
    *("PJRT_DEVICE", "CPU_NUM_DEVICES", "XLA_FLAGS", "LIBTPU_INIT_ARGS", "XLA_USE_SPMD"),
    *("TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"),
    *("XLA_HLO_DEBUG", "PT_XLA_DEBUG_LEVEL", "XLA_PERSISTENT_CACHE_PATH", "XLA_DISABLE_FUNCTIONALIZATION"),
)
XLA_AT_FIRST_TENSOR = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
XLA_FLAGS = (*XLA_AT_START, *XLA_AT_FIRST_TENSOR, *XLA_AT_IMPORT)
# Whole names, and not prefixes, so that a TORCH_HUB_TOKEN stays hidden.
_KNOWN_FLAGS = {
    *XLA_FLAGS,
    *("CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "CUBLAS_WORKSPACE_CONFIG", "NCCL_DEBUG"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ENABLE_MPS_FALLBACK"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "PYTORCH_MPS_FAST_MATH"),
    *("TORCH_LOGS", "TORCH_CPP_LOG_LEVEL", "TORCH_DISTRIBUTED_DEBUG", "TORCH_SHOW_CPP_STACKTRACES"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ONEDNN_MAX_CPU_ISA", "AMP_NB_TIMEOUT"),
}
_SHORTEST_SOUGHT = 6  # a value such as 1 or false also stands in sentences that have nothing to do with it
_OPTION = re.compile(r"""--env (?='?(\w+)=)(?:'[^']*'|"'"|\S)+""")  # as `shlex.quote` writes it


def is_secret(name: str) -> bool:
    return name not in _KNOWN_FLAGS


def shown(variables: Variables) -> Variables:
    return tuple((name, HIDDEN if is_secret(name) else value) for name, value in variables)


def hidden_in_line(text: str) -> str:
    """For the settings of a report that an earlier release stored, which have every value."""
    return _OPTION.sub(lambda found: f"--env {found[1]}={HIDDEN}" if is_secret(found[1]) else found[0], text)


def without_secrets(data: Any, variables: Variables) -> Any:
    """Part of a report, with no secret in the error messages and the lines of source that it quotes."""
    secrets = [value for name, value in variables if is_secret(name) and len(value) >= _SHORTEST_SOUGHT]
    return _replaced(data, sorted(secrets, key=len, reverse=True)) if secrets else data


def _replaced(data: Any, secrets: Iterable[str]) -> Any:
    if is_dataclass(data) and not isinstance(data, type):
        return replace(
            data, **_replaced({each.name: getattr(data, each.name) for each in fields(data)}, secrets)
        )
    if isinstance(data, Mapping):
        return {key: _replaced(each, secrets) for key, each in data.items()}
    if type(data) in (tuple, list):
        return type(data)(_replaced(each, secrets) for each in data)
    # A lone name, such as a module's or a dtype's, is not a quotation.
    if isinstance(data, str) and not re.fullmatch(r"[\w.-]*", data):
        for secret in secrets:
            data = data.replace(secret, HIDDEN)
    return data
