"""Weights that a run holds in another dtype than the user's. They keep their identity, and get their dtype back."""

from amp_nb.precision.weights.converted import ConvertedWeights
from amp_nb.precision.weights.loaded import LoadedWeights

__all__ = ["ConvertedWeights", "LoadedWeights"]
