"""The widget panel. Every open panel shows the kernel's state, so they all stay in step."""

from amp_nb.notebook.panel.registry import close_all, panel

__all__ = ["close_all", "panel"]
