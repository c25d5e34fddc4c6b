"""Loss scaling that the cell never sees."""

from amp_nb.engine.scaling.agreement import Peers
from amp_nb.engine.scaling.scale import LossScale
from amp_nb.engine.scaling.scaler import Scaler

__all__ = ["LossScale", "Peers", "Scaler"]
