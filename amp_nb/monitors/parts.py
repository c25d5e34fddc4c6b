"""Which monitors a run has. To add one, write a Part in this folder and list it here."""

from amp_nb.core.context import Context, Part
from amp_nb.monitors.dtypes import Dtypes
from amp_nb.monitors.loader_progress import LoaderProgress
from amp_nb.monitors.memory.part import Memory
from amp_nb.monitors.ops import Ops
from amp_nb.monitors.outcome import Outcome
from amp_nb.monitors.steps import Steps
from amp_nb.monitors.weight_updates import WeightUpdates


def parts(run: Context) -> list[type[Part]]:
    return [Steps, LoaderProgress, Dtypes, Ops, Memory, Outcome, WeightUpdates]
