"""The precisions that convert weights. Parameters keep their identity, and get their dtype back."""

from amp_nb.precision.weights.part import Weights

__all__ = ["Weights"]
