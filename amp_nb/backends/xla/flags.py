"""The environment flags that torch_xla reads only once, and whether that moment has passed."""

import os
import sys
from collections.abc import Mapping

from amp_nb.spec.environment import XLA_AT_FIRST_TENSOR, XLA_AT_IMPORT, XLA_AT_START, XLA_FLAGS
from amp_nb.spec.errors import AmpError

# What each flag was as amp_nb had it read. `--env` restores the environment, which then no longer tells.
as_read: dict[str, str | None] = {}


def is_on(value: str | None) -> bool:
    return (value or "").strip().lower() not in ("", "0", "false")


def note_read(names: tuple[str, ...]) -> None:
    for name in names:
        as_read.setdefault(name, os.environ.get(name))


def check(env: Mapping[str, str]) -> None:
    """Refuse a flag that could not have its effect."""
    if not env.keys() & XLA_FLAGS or not sys.modules.get("torch_xla"):
        return
    from amp_nb.backends.xla import torch_xla_api

    started = torch_xla_api.is_started()
    in_effect = {name: os.environ.get(name) for name in XLA_FLAGS} | as_read
    if started:
        in_effect["PJRT_DEVICE"] = torch_xla_api.hardware()
        if torch_xla_api.hardware() == "CPU":
            in_effect["CPU_NUM_DEVICES"] = str(torch_xla_api.device_count())
    for name in XLA_AT_IMPORT + (XLA_AT_START if started else ()):
        if name in env and env[name] != (in_effect[name] or "0"):
            raise _too_late(name, env[name])


def check_bf16_flags(env: Mapping[str, str]) -> None:
    """Nothing says whether these have been read, so try: with `env` applied, a first tensor reads them as asked."""
    from amp_nb.backends.xla import torch_xla_api

    asked = next((name for name in XLA_AT_FIRST_TENSOR if is_on(os.environ.get(name))), None)
    for name in env.keys() & XLA_AT_FIRST_TENSOR:
        if (name == asked) != (name == torch_xla_api.bf16_flag()):
            raise _too_late(name, env[name])


def _too_late(name: str, value: str) -> AmpError:
    return AmpError(
        f"torch_xla reads {name} only once, and has done so, so --env cannot change it now. "
        f"Restart the kernel, and put %env {name}={value} in the first cell."
    )
