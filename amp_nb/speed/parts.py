"""Which speed options a run has switched on."""

from amp_nb.core.context import Context, Part, chosen
from amp_nb.speed.channels_last import ChannelsLast
from amp_nb.speed.compiled import Compiled
from amp_nb.speed.emulation import Emulation
from amp_nb.speed.fused import Fused
from amp_nb.speed.recompute import Recompute
from amp_nb.speed.workers import Workers


def parts(run: Context) -> list[type[Part]]:
    request = run.plan.request
    eager = run.plan.device != "xla"
    return chosen(
        (Emulation, run.plan.emulate),
        (ChannelsLast, request.channels_last and eager),
        (Fused, request.fused),
        (Workers, request.workers),
        (Recompute, request.recompute or request.heal),
        (Compiled, request.compile and eager),
    )
