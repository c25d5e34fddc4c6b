"""Where a run's memory goes, and where it would go in another precision or with --recompute."""

from amp_nb.monitors.memory.part import Memory

__all__ = ["Memory"]
