"""Which parts decide what stays in fp32, and check that choice."""

from amp_nb.core.context import Context, Part, chosen
from amp_nb.diagnose.check.first_batches import FirstBatches, NoCheck
from amp_nb.diagnose.check.overflows import Overflows
from amp_nb.diagnose.check.ranks import SharedCures
from amp_nb.precision.cures import EarlierCures
from amp_nb.precision.keep_fp32 import KeepFp32


def parts(run: Context) -> list[type[Part]]:
    plan, request = run.plan, run.plan.request
    if not plan.autocast:
        return []
    checks = request.check and not plan.policy.fp8_linears
    return chosen(
        (KeepFp32, request.keep_fp32 or request.fp32_ops),
        (EarlierCures, request.heal),
        (FirstBatches if checks else NoCheck, True),
        (Overflows, checks and request.heal and plan.dtype == "float16"),
        (SharedCures, checks and request.heal),
    )
