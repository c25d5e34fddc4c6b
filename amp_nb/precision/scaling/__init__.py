"""Loss scaling that the cell never sees."""

from amp_nb.precision.scaling.scaler import LossScaler
from amp_nb.spec.loss_scale import LossScale

__all__ = ["LossScale", "LossScaler"]
