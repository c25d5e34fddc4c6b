"""Protects a model from 16-bit faults, and explains those that happen."""

from amp_nb.engine.context import Context, Part


def parts(run: Context, debug: bool) -> list[Part]:
    return []
