"""Finds, names, copies and restores the user's objects: tensors in containers, modules and random state."""
