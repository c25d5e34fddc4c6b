"""Assembles a run from its parts, shows it, and keeps the history. Importing this package needs no torch."""
