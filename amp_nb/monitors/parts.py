"""Which monitors a run has. To add one, write a Part in this folder and list it here."""

from amp_nb.core.context import Context, Part, chosen
from amp_nb.monitors.dtypes import Dtypes
from amp_nb.monitors.loader_progress import LoaderProgress
from amp_nb.monitors.loss_dtype import LossDtype
from amp_nb.monitors.memory.part import Memory
from amp_nb.monitors.ops import Ops
from amp_nb.monitors.outcome import Outcome
from amp_nb.monitors.rounded_updates import RoundedUpdates
from amp_nb.monitors.steps import Steps
from amp_nb.monitors.weight_updates import WeightUpdates


def parts(run: Context) -> list[type[Part]]:
    plan = run.plan
    return chosen(
        (Steps, True),
        (LoaderProgress, True),
        (Dtypes, True),
        (Ops, True),
        (Memory, True),
        (Outcome, True),
        (WeightUpdates, True),
        (RoundedUpdates, not plan.policy.has_master),
        (LossDtype, plan.autocast),
    )
