"""Finds a TPU from the PCI bus and the environment. torch_xla's own answers come from a metadata server."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
GOOGLE = "0x1ae0"  # also the vendor of a cloud machine's network card and disks
GENERATIONS = {
    "0x0027": "v2/v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "v7",
    "0x0056": "",
}


@dataclass(frozen=True)
class Tpu:
    name: str
    devices: int


def find_tpu(pci_devices: Path | None = None, environ: Mapping[str, str] = os.environ) -> Tpu | None:
    chips = _chips(pci_devices or PCI_DEVICES)
    if chips:
        cores = 2 if chips[0] == "v2/v3" else 1
        return Tpu(f"TPU {chips[0]}".strip(), cores * len(chips))
    # A sandbox may hide the bus. Colab's other runtimes have the variable too, but empty.
    if "1" not in (environ.get("COLAB_TPU_1VM"), environ.get("ISTPUVM")):
        return None
    kind = re.fullmatch(r"(v\w+)-([0-9]+)", environ.get("TPU_ACCELERATOR_TYPE", ""))
    return Tpu(f"TPU {kind[1].replace('litepod', 'e')}", int(kind[2])) if kind else Tpu("TPU", 1)


@cache
def _chips(pci_devices: Path) -> tuple[str, ...]:
    found = []
    for vendor in sorted(pci_devices.glob("*/vendor")):
        try:
            if vendor.read_text().strip() == GOOGLE:
                found.append(vendor.with_name("device").read_text().strip())
        except OSError:
            continue
    return tuple(GENERATIONS[device] for device in found if device in GENERATIONS)
