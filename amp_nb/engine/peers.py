"""Agreement between the processes that train one model."""

from amp_nb.engine.context import Context, Part
from amp_nb.engine.scaling import Scaler


def is_first_rank() -> bool:
    return True


def parts(run: Context, scaler: Scaler | None) -> list[Part]:
    return []
