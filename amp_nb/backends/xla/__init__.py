"""TPUs, and XLA:CPU as their stand-in, through torch_xla. Only `torch_xla_api` imports it, when a run starts."""

from amp_nb.backends.xla.backend import XlaBackend, describe
from amp_nb.backends.xla.hardware import find_tpu
from amp_nb.backends.xla.install import is_installed, missing_message
from amp_nb.backends.xla.selection import cell_uses_xla
from amp_nb.backends.xla.spawning import refuse_own_processes

__all__ = [
    "XlaBackend",
    "cell_uses_xla",
    "describe",
    "find_tpu",
    "is_installed",
    "missing_message",
    "refuse_own_processes",
]
