"""The precisions that convert weights. Parameters keep their identity, and get their dtype back."""

from amp_nb.engine.weights.part import Weights

__all__ = ["Weights"]
