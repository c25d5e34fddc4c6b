"""Keeps the user's files as they were, whatever a trial saves, renames or deletes."""

from amp_nb.comparison.files.guard import FileGuard

__all__ = ["FileGuard"]
