"""The speed options. Each works on an unedited cell, and is undone when it ends."""

from amp_nb.engine.context import Context, Part
from amp_nb.engine.speed.channels_last import ChannelsLast
from amp_nb.engine.speed.compiled import Compiled
from amp_nb.engine.speed.emulation import Emulation
from amp_nb.engine.speed.fused import Fused


def parts(run: Context) -> list[Part]:
    request = run.plan.request
    eager = run.plan.device != "xla"
    chosen = [
        (run.plan.emulate, Emulation),
        (request.channels_last and eager, ChannelsLast),
        (request.fused, Fused),
        (request.compile and eager, Compiled),
    ]
    return [part(run) for wanted, part in chosen if wanted]
