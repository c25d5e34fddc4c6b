"""The runs that have repairs switched on. Kernels are shared by all threads, so they look their run up."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.compiler.config

from amp_nb.compat.compiler import is_compiling
from amp_nb.compat.patches import Setting
from amp_nb.precision.repairs.logits import LogitMemory

CACHE_TAG = "+amp_nb-repairs"
_TAG = Setting(
    "`torch.compiler.config.cache_key_tag`, once a compiled graph holds a repair",
    lambda: torch.compiler.config.cache_key_tag,
)


@dataclass(eq=False)
class ActiveRepairs:
    device: str
    fired: Callable[[str, str], None]
    thread: int = field(default_factory=threading.get_ident)
    logits: LogitMemory = field(default_factory=LogitMemory)
    inspected: set[str] = field(default_factory=set)


runs: list[ActiveRepairs] = []
_tagged = False


def current() -> ActiveRepairs:
    """This thread's innermost run; else the latest, since a thread that a cell starts has none."""
    # A kernel on another thread can outlast the last run.
    active = runs[::-1] or [ActiveRepairs("", lambda op, what: None)]
    thread = threading.get_ident()
    return next((run for run in active if run.thread == thread), active[0])


def report(op: str, what: str) -> None:
    mark_compiled_graph()
    current().fired(op, what)


def mark_compiled_graph() -> None:
    """torch.compile's disk cache is keyed on the code, which does not show a repair: give it its own key."""
    global _tagged
    if runs and is_compiling() and not torch.compiler.config.cache_key_tag.endswith(CACHE_TAG):
        _tagged = True
        torch.compiler.config.cache_key_tag += CACHE_TAG


def unmark_compiled_graphs() -> None:
    global _tagged
    if _tagged:
        torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.removesuffix(CACHE_TAG)
        _tagged = False
