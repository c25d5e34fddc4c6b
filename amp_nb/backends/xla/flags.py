"""The environment flags that torch_xla reads only once, and whether that moment has passed."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from amp_nb.spec.errors import AmpError

READ_AT_IMPORT = ("XLA_IR_DEBUG", "PT_XLA_DEBUG", "XLA_USE_EAGER_DEBUG_MODE", "TPU_LIBRARY_PATH")
READ_AT_START = (
    "PJRT_DEVICE",
    "CPU_NUM_DEVICES",
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "TPU_VISIBLE_CHIPS",
    "TPU_PROCESS_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "XLA_USE_SPMD",
    "XLA_HLO_DEBUG",
    "PT_XLA_DEBUG_LEVEL",
    "XLA_PERSISTENT_CACHE_PATH",
    "XLA_DISABLE_FUNCTIONALIZATION",
)
READ_AT_FIRST_TENSOR = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
WITHOUT_EFFECT = ("XLA_USE_FP16", "XLA_DOWNCAST_FP16")
NAMES = (*READ_AT_START, *READ_AT_FIRST_TENSOR, *READ_AT_IMPORT)

# What each flag was as amp_nb had it read. `--env` restores the environment, which then no longer tells.
as_read: dict[str, str | None] = {}


def is_on(value: str | None) -> bool:
    return (value or "").strip().lower() not in ("", "0", "false")


def note_read(names: tuple[str, ...]) -> None:
    for name in names:
        as_read.setdefault(name, os.environ.get(name))


def check(env: Mapping[str, str]) -> None:
    """Refuse a flag that could not have its effect."""
    for name in WITHOUT_EFFECT:
        if is_on(env.get(name)):
            raise AmpError(f"torch_xla no longer acts on {name}. Leave it out, and write %%amp auto.")
    if not env.keys() & NAMES or not sys.modules.get("torch_xla"):
        return
    from amp_nb.backends.xla import torch_xla_api

    started = torch_xla_api.is_started()
    in_effect = {name: os.environ.get(name) for name in NAMES} | as_read
    if started:
        in_effect["PJRT_DEVICE"] = torch_xla_api.hardware()
        if torch_xla_api.hardware() == "CPU":
            in_effect["CPU_NUM_DEVICES"] = str(torch_xla_api.device_count())
    for name in READ_AT_IMPORT + (READ_AT_START if started else ()):
        if name in env and env[name] != (in_effect[name] or "0"):
            raise _too_late(name, env[name])
    asked = {name: env[name] for name in READ_AT_FIRST_TENSOR if name in env}
    if asked and started:
        # Nothing says whether these have been read, so try: a first tensor made now reads them as asked.
        with _applied(asked):
            wanted, actual = bf16_flag_in_environment(), torch_xla_api.bf16_flag()
        for name, value in asked.items():
            if (name == wanted) != (name == actual):
                raise _too_late(name, value)


def bf16_flag_in_environment() -> str | None:
    return next((name for name in READ_AT_FIRST_TENSOR if is_on(os.environ.get(name))), None)


@contextmanager
def _applied(env: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            del os.environ[name]
        os.environ.update(before)


def _too_late(name: str, value: str) -> AmpError:
    return AmpError(
        f"torch_xla reads {name} only once, and has done so, so --env cannot change it now. "
        f"Restart the kernel, and put %env {name}={value} in the first cell."
    )
