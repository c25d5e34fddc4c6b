"""Finds the device, and gives a run its clock, flags and memory figures."""

from collections.abc import Mapping
from dataclasses import replace

from amp_nb.backends import accelerator, cpu, cuda, mps, xla
from amp_nb.backends.base import Backend
from amp_nb.backends.host import detect_host, installed_versions, ipython_shell
from amp_nb.spec.errors import AmpError
from amp_nb.spec.runtime import Runtime

_BACKENDS: dict[str, type[Backend]] = {
    "cpu": cpu.CpuBackend,
    "cuda": cuda.CudaBackend,
    "mps": mps.MpsBackend,
    "xla": xla.XlaBackend,
    **dict.fromkeys(accelerator.NAMES, accelerator.AcceleratorBackend),
}


def detect(
    device: str | None = None, variables: Mapping[str, object] | None = None, source: str = ""
) -> Runtime:
    """The runtime for `device`, or for the best device here. The cell's variables and source are hints."""
    present = _accelerators()
    best = next(iter(present), None)
    if device is None and best != "xla":
        hints = getattr(ipython_shell(), "user_ns", {}) if variables is None else variables
        device = "xla" if xla.cell_uses_xla(hints, source) else None
    kind, _, number = (device or best or "cpu").partition(":")
    if kind == "tpu" and best == "xla":
        kind = "xla"
    index = int(number) if number and kind != "cpu" else None
    _check_present(kind, present)
    if kind == "xla":
        runtime = xla.describe()
        present[kind] = runtime.device_count
        xla.refuse_own_processes(source, runtime.device_count)
    if index is not None and index >= present[kind]:
        raise AmpError(f"There is no {device}: this runtime has {present[kind]}. Use --device {kind}:0.")
    return replace(
        runtime if kind == "xla" else _describe(kind, index),
        host=detect_host(),
        device_count=present.get(kind, 1),
        device_index=index,
        accelerator=best,
        versions=dict(installed_versions()),
    )


def _accelerators() -> dict[str, int]:
    """How many devices of each kind there are, best first."""
    others = accelerator.present()
    tpu = None if "tpu" in others else xla.find_tpu()
    counts = {"xla": tpu.devices if tpu else 0, **others, "cuda": cuda.count(), "mps": mps.count()}
    return {kind: count for kind, count in counts.items() if count}


def _check_present(kind: str, present: Mapping[str, int]) -> None:
    if kind == "cpu" or kind in present or (kind == "xla" and xla.is_installed()):
        return
    if kind == "xla":
        raise AmpError(xla.missing_message(installed_versions(), tpu=False))
    cause = f"This runtime has no {kind} device."
    if kind == "ipu":
        cause = "A Graphcore IPU cannot be used: its PyTorch stops at 2.0, and amp_nb needs 2.8 or later."
    choices = " or ".join(f"--device {each}" for each in [*present, "cpu"])
    raise AmpError(f"{cause} Use {choices}, or leave --device out.")


def _describe(kind: str, index: int | None) -> Runtime:
    if kind in accelerator.NAMES:
        return accelerator.describe(kind, index)
    return cpu.describe() if kind == "cpu" else {"cuda": cuda, "mps": mps}[kind].describe(index)


def assume(device: str | None) -> Runtime:
    """The runtime to write code for: the one here, or a capable one of that kind where it is absent."""
    try:
        return detect(device)
    except AmpError:
        kind, _, number = str(device).partition(":")
        if kind == "ipu":
            raise
        native = ("bf16",) if kind in ("xla", "tpu", "hpu") else ("bf16", "fp16")
        capability = (8, 0) if kind == "cuda" else None
        index = int(number) if number else None
        return Runtime(detect_host(), kind, kind.upper(), native, device_index=index, capability=capability)


def backend_for(runtime: Runtime) -> Backend:
    return _BACKENDS[runtime.device](runtime)
