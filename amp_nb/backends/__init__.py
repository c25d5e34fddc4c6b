"""Finds the device, and gives a run its clock, flags and memory figures."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from amp_nb.backends import cpu, cuda, mps
from amp_nb.backends.base import Backend
from amp_nb.backends.host import detect_host, installed_versions
from amp_nb.errors import AmpError
from amp_nb.runtime import Runtime

# Best first. Each has count() and describe(index).
_ACCELERATORS: dict[str, Any] = {"cuda": cuda, "mps": mps}
_BACKENDS = {"cpu": cpu.CpuBackend, "cuda": cuda.CudaBackend, "mps": mps.MpsBackend}


def detect(
    device: str | None = None, variables: Mapping[str, Any] | None = None, source: str = ""
) -> Runtime:
    """The runtime for `device`, or for the best device here. The cell's variables and source are hints."""
    present = {kind: count for kind, module in _ACCELERATORS.items() if (count := module.count())}
    best = next(iter(present), None)
    kind, _, number = (device or best or "cpu").partition(":")
    index = int(number) if number and kind != "cpu" else None
    if kind != "cpu" and kind not in present:
        choices = " or ".join(f"--device {each}" for each in [*present, "cpu"])
        raise AmpError(f"This runtime has no {kind} device. Use {choices}, or leave --device out.")
    if index is not None and index >= present[kind]:
        raise AmpError(f"There is no {device}: this runtime has {present[kind]}. Use --device {kind}:0.")
    return replace(
        cpu.describe() if kind == "cpu" else _ACCELERATORS[kind].describe(index),
        host=detect_host(),
        device_count=present.get(kind, 1),
        device_index=index,
        accelerator=best,
        versions=dict(installed_versions()),
    )


def assume(device: str | None) -> Runtime:
    """The runtime to write code for: the one here, or a capable one of that kind where it is absent."""
    try:
        return detect(device)
    except AmpError:
        kind, _, number = str(device).partition(":")
        native = ("bf16",) if kind in ("xla", "tpu", "hpu") else ("bf16", "fp16")
        capability = (8, 0) if kind == "cuda" else None
        index = int(number) if number else None
        return Runtime(detect_host(), kind, kind.upper(), native, device_index=index, capability=capability)


def backend_for(runtime: Runtime) -> Backend:
    return _BACKENDS[runtime.device](runtime)
