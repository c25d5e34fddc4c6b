"""The IPython extension. Loading it imports neither torch nor ipywidgets."""

import sys
from typing import TYPE_CHECKING, Any

from amp_nb.spec.report import Report

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def _formatter(shell: Any) -> Any:
    return shell.display_formatter.mimebundle_formatter


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from amp_nb.notebook.magics import AmpMagics

    unload_ipython_extension(shell)
    magics = AmpMagics(shell)
    shell.register_magics(magics)
    magics.cells.listen()
    shell.input_transformers_cleanup.append(magics.rewrite_first_line)
    _formatter(shell).for_type(Report, _as_summary)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    manager = shell.magics_manager
    magics = manager.registry.pop("AmpMagics", None)
    if magics is None:
        return
    magics.cells.close()
    shell.input_transformers_cleanup.remove(magics.rewrite_first_line)
    _formatter(shell).pop(Report, None)
    for kind in ("line", "cell"):
        manager.magics[kind].pop("amp", None)
    if magics in shell.configurables:
        shell.configurables.remove(magics)
    if panels := sys.modules.get("amp_nb.notebook.panel"):
        panels.close_all()


def _as_summary(report: Report) -> dict[str, str]:
    from amp_nb import views

    return views.summary(report).bundle()
