"""Which parts check a run against fp32, and cure or explain its faults."""

from amp_nb.core.context import Context, Part, chosen
from amp_nb.diagnose.check import FirstBatches, NoCheck
from amp_nb.diagnose.debug import Debug
from amp_nb.diagnose.failures import Failures
from amp_nb.diagnose.out_of_memory import OutOfMemory
from amp_nb.diagnose.ranks import SharedCures
from amp_nb.precision.cures import EarlierCures
from amp_nb.precision.keep_fp32 import KeepFp32


def parts(run: Context) -> list[type[Part]]:
    plan, request = run.plan, run.plan.request
    checks = plan.autocast and request.check and not plan.policy.fp8_linears
    return chosen(
        (KeepFp32, plan.autocast and (request.keep_fp32 or request.fp32_ops)),
        (EarlierCures, plan.autocast and request.heal),
        (FirstBatches if checks else NoCheck, plan.autocast),
        (SharedCures, checks and request.heal),
        (Debug, run.debug),
        (Failures, True),
        (OutOfMemory, True),
    )
