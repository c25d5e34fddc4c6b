"""Which parts a run needs to store and protect its weights in the planned precision."""

from amp_nb.core.context import Context, Part, chosen
from amp_nb.precision.attention import GroupedAttention
from amp_nb.precision.fp8 import Fp8Linears
from amp_nb.precision.frameworks import Frameworks
from amp_nb.precision.mixed_dtypes import MixedDtypes
from amp_nb.precision.recurrent import RecurrentLayers
from amp_nb.precision.scaling.unscaled import UnscaledOverflow
from amp_nb.precision.weights import ConvertedWeights, LoadedWeights


def parts(run: Context) -> list[type[Part]]:
    plan = run.plan
    steers_cuda = plan.device == "cuda" and plan.autocast and plan.request.heal
    return chosen(
        (Fp8Linears, plan.policy.fp8_linears),
        (Frameworks, True),
        (MixedDtypes, plan.autocast and plan.request.heal),
        (ConvertedWeights, plan.casts_weights),
        (LoadedWeights, not plan.casts_weights),
        (UnscaledOverflow, plan.dtype == "float16" and plan.loss_scale == "off"),
        (GroupedAttention, steers_cuda and plan.runtime.support("bf16") != "native"),  # later GPUs have flash
        (RecurrentLayers, steers_cuda and plan.dtype == "bfloat16"),
    )
