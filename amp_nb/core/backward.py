"""Backward passes: they run without autocast, and in fp16 through the loss scaler.

The patch sits below the public `backward` and `grad`. torch.compile traces those, and a loss scale that
reached a graph would poison its disk cache for later processes.
"""

from typing import Any

from amp_nb.compat.autograd import RUN_BACKWARD, BackwardCall, Engine, in_backward, under_torch_func, walk
from amp_nb.compat.compiler import count_dispatch_modes, is_tracing
from amp_nb.compat.patches import instead_of
from amp_nb.core.bystanders import are_the_cells, on_older_thread
from amp_nb.core.context import Context, Part
from amp_nb.core.module_calls import INSIDE, OUTSIDE, THREAD, without_autocast
from amp_nb.core.optimizers import Optimizers
from amp_nb.core.scaler import Scaler
from amp_nb.core.weight_cache import WeightCache


class Backward(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._cache, self._optimizers = run.shared(WeightCache), run.shared(Optimizers)
        self._scaler = run.shared(Scaler)

    @instead_of(*RUN_BACKWARD)
    def backward(self, engine: Engine, *args: Any, **kwargs: Any) -> Any:
        if count_dispatch_modes() and is_tracing():
            return engine(*args, **kwargs)
        call, run = BackwardCall.from_engine_arguments(*args, **kwargs), self.run
        if on_older_thread(run) and not are_the_cells(run, walk(call.roots()).leaves):
            return call.run(engine)
        # A checkpoint then recomputes as it would on the engine's own threads.
        where = OUTSIDE if THREAD.where == INSIDE else THREAD.where
        if is_inner := in_backward():
            self._scaler.join(call)
        if is_inner or run.own_work or under_torch_func() or (not call.accumulate_grad and call.is_batched()):
            return without_autocast(run, where, call.run, engine)
        self._optimizers.end_failed_steps()
        run.events.backward(call)
        if self._cache.holds_copies:
            self._cache.drop()
        result = without_autocast(run, where, self._scaler.backward, call, engine)
        run.events.backward_done(call)
        return result
