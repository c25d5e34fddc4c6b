"""Repairs for the ops that autocast mishandles, and hints for the errors that are left."""

from amp_nb.precision.repairs.hints import hint_for
from amp_nb.precision.repairs.install import kept_registered, repaired

__all__ = ["hint_for", "kept_registered", "repaired"]
