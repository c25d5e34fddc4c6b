"""Which parts decide what stays in fp32, and check that choice."""

from amp_nb.core.context import Context, Part, chosen
from amp_nb.diagnose.outside_products import OutsideProducts
from amp_nb.diagnose.rounding import Rounding
from amp_nb.precision.keep_fp32 import KeepFp32
from amp_nb.precision.preparation import Preparation


def parts(run: Context) -> list[type[Part]]:
    plan = run.plan
    return chosen(
        (Preparation, plan.autocast and plan.request.scope == "cell"),
        (KeepFp32, plan.request.keep_fp32 and plan.autocast),
        (Rounding, plan.autocast and plan.device != "xla"),  # a read would cost XLA a graph
        (OutsideProducts, plan.autocast and plan.request.scope == "cell"),
    )
