"""Mixed precision for unedited PyTorch cells: `%load_ext amp_nb`, then `%%amp` above a training cell."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amp_nb.api import Run, amp, detect, device, history, last_report, load_state_dict, state_dict
    from amp_nb.comparison import compare, tune
    from amp_nb.notebook import load_ipython_extension, unload_ipython_extension
    from amp_nb.notebook.panel import panel
    from amp_nb.spec.errors import AmpError
    from amp_nb.spec.report import Comparison, Report
    from amp_nb.spec.runtime import Runtime

__version__ = "0.1.0"
__all__ = [
    "AmpError",
    "Comparison",
    "Report",
    "Run",
    "Runtime",
    "amp",
    "compare",
    "detect",
    "device",
    "history",
    "last_report",
    "load_ipython_extension",
    "load_state_dict",
    "panel",
    "state_dict",
    "tune",
    "unload_ipython_extension",
]

# Each name is imported on first use, so that loading the extension does not import torch.
_HOMES = {
    "AmpError": "spec.errors",
    "Comparison": "spec.report",
    "Report": "spec.report",
    "Runtime": "spec.runtime",
    "compare": "comparison",
    "tune": "comparison",
    "load_ipython_extension": "notebook",
    "unload_ipython_extension": "notebook",
    "panel": "notebook.panel",
}

# A pickle names the module of each class. These are the modules that earlier releases pickled reports under.
sys.modules.update(
    {
        f"amp_nb.{name}": import_module(f"amp_nb.spec.{name}")
        for name in ("errors", "findings", "report", "runtime")
    }
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'amp_nb' has no attribute {name!r}")
    return getattr(import_module(f"amp_nb.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
