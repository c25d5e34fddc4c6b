"""Which parts explain a run's faults."""

from amp_nb.core.context import Context, Part, chosen
from amp_nb.diagnose.debug import Debug
from amp_nb.diagnose.non_finite import NonFinite
from amp_nb.diagnose.out_of_memory import OutOfMemory


def parts(run: Context) -> list[type[Part]]:
    return chosen((Debug, run.debug), (NonFinite, True), (OutOfMemory, True))
