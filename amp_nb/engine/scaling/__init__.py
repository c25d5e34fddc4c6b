"""Loss scaling that the cell never sees."""

from amp_nb.engine.scaling.scale import LossScale
from amp_nb.engine.scaling.scaler import Peers, Scaler

__all__ = ["LossScale", "Peers", "Scaler"]
