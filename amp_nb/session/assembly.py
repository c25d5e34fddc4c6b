"""Lists the parts of a run. They are installed in this order, and restored in the reverse."""

from amp_nb import xla
from amp_nb.compat.features import usable
from amp_nb.core.autocast import Autocast
from amp_nb.core.backward import Backward
from amp_nb.core.context import Context, Part
from amp_nb.core.loaders import Loaders
from amp_nb.core.lost_stops import LostStops
from amp_nb.core.model_devices import ModelDevices
from amp_nb.core.module_calls import ModuleCalls
from amp_nb.core.optimizers import Optimizers
from amp_nb.core.scaler import Scaler
from amp_nb.core.settings import Settings
from amp_nb.core.weight_cache import WeightCache
from amp_nb.diagnose.parts import parts as diagnosis_parts
from amp_nb.monitors.parts import parts as monitor_parts
from amp_nb.precision.checkpoints import Checkpoints
from amp_nb.precision.fp32_modules import Fp32Modules
from amp_nb.precision.parts import parts as precision_parts
from amp_nb.precision.scaling.own_scaler import OwnScaler
from amp_nb.precision.scope import Scope
from amp_nb.speed.parts import parts as speed_parts


def _built(run: Context, *parts: type[Part]) -> list[Part]:
    """Leaves out those that need a private name which this torch has moved."""
    return [
        run.shared(part) for part in parts if all(usable(feature, run.findings) for feature in part.needs)
    ]


def assemble(run: Context, scaler: Scaler, own_scaler: OwnScaler) -> list[Part]:
    cache = WeightCache(run)
    return [
        Settings(run),
        ModelDevices(run),
        *([Autocast(run)] if run.plan.autocast else []),
        cache,
        ModuleCalls(run, cache),
        *([run.shared(Fp32Modules), Checkpoints(run), Scope(run)] if run.plan.autocast else []),
        Loaders(run),
        LostStops(run),
        Backward(run, cache, scaler),
        Optimizers(run, scaler),
        scaler,
        *_built(run, *precision_parts(run), *speed_parts(run), *monitor_parts(run)),
        own_scaler,
        *(xla.parts(run) if run.plan.device == "xla" else []),
        *_built(run, *diagnosis_parts(run)),
    ]
