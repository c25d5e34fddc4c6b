"""Backward passes: they run without autocast, and in fp16 through the loss scaler.

The patch sits below the public `backward` and `grad`. torch.compile traces those, and a loss scale that
reached a graph would poison its disk cache for later processes.
"""

from typing import Any

import torch

from amp_nb.compat.autograd import RUN_BACKWARD, BackwardCall, in_backward, under_torch_func, walk
from amp_nb.compat.compiler import count_dispatch_modes, is_tracing, never_compiled
from amp_nb.compat.patches import Patch
from amp_nb.core.bystanders import are_the_cells, on_older_thread
from amp_nb.core.context import Context, Part
from amp_nb.core.module_calls import INSIDE, OUTSIDE, THREAD
from amp_nb.core.scaler import Scaler
from amp_nb.core.weight_cache import WeightCache

_ENGINE: Patch["Backward"] = Patch(*RUN_BACKWARD)


@_ENGINE.stand_in
@never_compiled
def run_backward(*args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    part = _ENGINE.owner
    if part is None or (count_dispatch_modes() and is_tracing()):
        return _ENGINE.original(*args, **kwargs)
    call, run = BackwardCall.from_engine_arguments(*args, **kwargs), part.run
    if on_older_thread(run) and not are_the_cells(run, walk(call.roots()).leaves):
        return call.run(_ENGINE.original)
    return part.backward(call)


class Backward(Part):
    patches = (_ENGINE,)

    def __init__(self, run: Context, cache: WeightCache, scaler: Scaler) -> None:
        super().__init__(run)
        self._cache, self._scaler = cache, scaler
        self._device = run.plan.device if run.plan.autocast else None

    def backward(self, call: BackwardCall) -> Any:
        __tracebackhide__ = True
        scaler = self._scaler
        if in_backward():
            scaler.join(call)
            return self._without_autocast(call, scaled=False)
        if self.run.own_work:
            return self._without_autocast(call, scaled=False)
        if under_torch_func() or (not call.accumulate_grad and call.is_batched()):
            return self._without_autocast(call, scaled=False)
        run = self.run
        if run.recover:
            run.recover()
        for listener in run.events.backward.listeners:
            listener(call)
        if self._cache.holds_copies:
            self._cache.drop()
        result = self._without_autocast(call, scaled=True)
        for listener in run.events.backward_done.listeners:
            listener(call)
        return result

    def _without_autocast(self, call: BackwardCall, scaled: bool) -> Any:
        __tracebackhide__ = True
        device, where = self._device, THREAD.where
        suspend = device is not None and torch.is_autocast_enabled(device)
        try:
            if where == INSIDE:  # a checkpoint recomputes as it would on the engine's own threads
                THREAD.where = OUTSIDE
            if device and suspend:
                torch.set_autocast_enabled(device, False)
            return self._scaler.backward(call, _ENGINE.original) if scaled else call.run(_ENGINE.original)
        finally:
            THREAD.where = where
            if device and suspend:
                torch.set_autocast_enabled(device, True)
