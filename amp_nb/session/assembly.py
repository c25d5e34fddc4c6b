"""Lists the parts of a run. They are installed in this order, and restored in the reverse."""

from amp_nb import xla
from amp_nb.compat.features import usable
from amp_nb.core.autocast import Autocast
from amp_nb.core.backward import Backward
from amp_nb.core.context import Context, Part
from amp_nb.core.loaders import Loaders
from amp_nb.core.lost_stops import LostStops
from amp_nb.core.module_calls import ModuleCalls
from amp_nb.core.optimizers import Optimizers
from amp_nb.core.saved_tensor_hooks import SavedTensorHooks
from amp_nb.core.scaler import Scaler
from amp_nb.core.settings import Settings
from amp_nb.core.weight_cache import WeightCache
from amp_nb.diagnose.check import FirstBatches, NoCheck
from amp_nb.diagnose.debug import Debug
from amp_nb.diagnose.failures import Failures
from amp_nb.diagnose.ranks import SharedCures
from amp_nb.diagnose.tracebacks import Tracebacks
from amp_nb.monitors.dtypes import Dtypes
from amp_nb.monitors.loader_progress import LoaderProgress
from amp_nb.monitors.memory.part import Memory
from amp_nb.monitors.ops import Ops
from amp_nb.monitors.outcome import Outcome
from amp_nb.monitors.steps import Steps
from amp_nb.monitors.weight_updates import WeightUpdates
from amp_nb.precision.attention import GroupedAttention
from amp_nb.precision.checkpoints import Checkpoints
from amp_nb.precision.cures import EarlierCures
from amp_nb.precision.fp8 import Fp8Linears
from amp_nb.precision.fp32_modules import Fp32Modules
from amp_nb.precision.frameworks import Frameworks
from amp_nb.precision.keep_fp32 import KeepFp32
from amp_nb.precision.mixed_dtypes import MixedDtypes
from amp_nb.precision.recurrent import RecurrentLayers
from amp_nb.precision.scaling.own_scaler import OwnScaler
from amp_nb.precision.scope import Scope
from amp_nb.precision.weights import ConvertedWeights, LoadedWeights
from amp_nb.spec.plan import Plan
from amp_nb.speed.channels_last import ChannelsLast
from amp_nb.speed.compiled import Compiled
from amp_nb.speed.emulation import Emulation
from amp_nb.speed.fused import Fused
from amp_nb.speed.recompute import Recompute
from amp_nb.speed.workers import Workers

Candidates = list[tuple[type[Part], object]]  # each part, and whether the run needs it


def assemble(run: Context, scaler: Scaler) -> list[Part]:
    run.share(Scaler, scaler)
    plan = run.plan
    return [
        *_built(run, _interception(plan)),
        scaler,
        *_built(run, [*_precision(plan), *_speed(plan), *_monitors()]),
        *(xla.parts(run) if plan.device == "xla" else []),
        *_built(run, _diagnosis(plan, run.debug)),
    ]


def _built(run: Context, candidates: Candidates) -> list[Part]:
    """Leaves out those that need a private name which this torch has moved."""
    needed = (part for part, is_needed in candidates if is_needed)
    return [run.shared(part) for part in needed if all(usable(each, run.findings) for each in part.needs)]


def _interception(plan: Plan) -> Candidates:
    return [
        (Settings, True),
        (Autocast, plan.autocast),
        (WeightCache, plan.autocast),
        (SavedTensorHooks, True),
        (ModuleCalls, True),
        (Fp32Modules, plan.autocast),
        (Checkpoints, plan.autocast),
        (Scope, plan.autocast),
        (Loaders, True),
        (LostStops, True),
        (Backward, True),
        (Optimizers, True),
    ]


def _precision(plan: Plan) -> Candidates:
    steers_cuda = plan.device == "cuda" and plan.autocast and plan.request.heal
    return [
        (Fp8Linears, plan.policy.fp8_linears),
        (Frameworks, True),
        (MixedDtypes, plan.autocast and plan.request.heal),
        (ConvertedWeights if plan.casts_weights else LoadedWeights, True),
        (GroupedAttention, steers_cuda and plan.runtime.support("bf16") != "native"),  # later GPUs have flash
        (RecurrentLayers, steers_cuda and plan.dtype == "bfloat16"),
    ]


def _speed(plan: Plan) -> Candidates:
    request, is_eager = plan.request, plan.device != "xla"
    return [
        (Emulation, plan.emulate),
        (ChannelsLast, request.channels_last and is_eager),
        (Fused, request.fused),
        (Workers, request.workers),
        (Recompute, request.recompute or request.heal),
        (Compiled, request.compile and is_eager),
    ]


def _monitors() -> Candidates:
    return [
        (each, True)
        for each in (Steps, LoaderProgress, Dtypes, Ops, Memory, Outcome, WeightUpdates, OwnScaler)
    ]


def _diagnosis(plan: Plan, debug: bool) -> Candidates:
    request = plan.request
    checks = plan.autocast and request.check and not plan.policy.fp8_linears
    return [
        (KeepFp32, plan.autocast and (request.keep_fp32 or request.fp32_ops)),
        (EarlierCures, plan.autocast and request.heal),
        (FirstBatches if checks else NoCheck, plan.autocast),
        (SharedCures, checks and request.heal),
        (Debug, debug),
        (Failures, True),
        (Tracebacks, True),
    ]
