"""Where a run's memory goes, as measured, and one thing to try when it is short."""

from amp_nb.monitors.memory.part import Memory

__all__ = ["Memory"]
