"""Protects a model from 16-bit faults, and explains those that happen."""

from amp_nb.engine.context import Context, Part
from amp_nb.guards.batch_norm import RunningStatistics
from amp_nb.guards.debug import Debug
from amp_nb.guards.digits import Digits
from amp_nb.guards.keep_fp32 import KeepFp32
from amp_nb.guards.movement import Movement
from amp_nb.guards.narrow_weights import NarrowWeights
from amp_nb.guards.non_finite import NonFinite
from amp_nb.guards.outside_products import OutsideProducts
from amp_nb.guards.rounding import Rounding
from amp_nb.guards.skips import Skips, UnscaledOverflow


def parts(run: Context) -> list[Part]:
    plan = run.plan
    wanted: list[tuple[type[Part], object]] = [
        (KeepFp32, plan.request.keep_fp32 and plan.autocast),
        (UnscaledOverflow, plan.precision == "fp16" and plan.loss_scale == "off"),
        (RunningStatistics, plan.dtype == "float16"),
        (Skips, True),
        (Movement, True),
        (NarrowWeights, plan.precision != "fp16-master"),
        (Rounding, plan.autocast and plan.device != "xla"),  # a read would cost XLA a graph
        (Digits, plan.autocast),
        (OutsideProducts, plan.autocast and plan.request.scope == "cell"),
        (Debug, run.debug),
        (NonFinite, True),
    ]
    return [part(run) for part, applies in wanted if applies]
