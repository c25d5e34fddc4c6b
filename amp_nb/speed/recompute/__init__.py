"""Activation checkpointing for an unedited model: on request, or as the cure for running out of memory."""

from amp_nb.speed.recompute.part import Recompute

__all__ = ["Recompute"]
