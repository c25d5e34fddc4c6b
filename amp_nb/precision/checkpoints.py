"""Has `torch.utils.checkpoint` recompute a function the way that it first ran.

torch puts back autocast's flags. It knows nothing of the module whose code the function is, or of the rule.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from amp_nb.compat.autocast_blocks import own_autocast_blocks
from amp_nb.compat.autograd import CHECKPOINT_SET_UP, REENTRANT_CHECKPOINT
from amp_nb.compat.compiler import inside_compiled_call, is_tracing, transparent
from amp_nb.compat.function_modes import CellMode
from amp_nb.compat.patches import instead_of
from amp_nb.core.context import Part
from amp_nb.core.module_calls import OUTSIDE, THREAD
from amp_nb.core.weight_cache import WeightCache
from amp_nb.precision.fp32_modules import in_frame
from amp_nb.precision.rule.frames import Frame

Function = Callable[..., Any]


class _AsItFirstRan:
    def __init__(self, function: Function, cell_mode: CellMode | None) -> None:
        self._function, self._where = function, THREAD.where
        self._users_blocks = own_autocast_blocks() - THREAD.blocks
        self._frame: Frame | None = THREAD.frame
        self._cell_mode = copy.copy(cell_mode) if self._where == OUTSIDE else None
        if self._frame is not None:
            self._frame.forget()  # the second pass will not know what came before the checkpoint either
            self._frame = Frame(self._frame.treatment, self._frame.module, self._frame.level)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        where, blocks, caller = THREAD.where, THREAD.blocks, THREAD.frame
        call = partial(self._function, *args, **kwargs)
        try:
            THREAD.where, THREAD.blocks = self._where, own_autocast_blocks() - self._users_blocks
            if self._frame is None:
                call = partial(self._cell_mode.call, True, call) if self._cell_mode else call
                return in_frame(None, call)
            frame = Frame(self._frame.treatment, self._frame.module, self._frame.level)
            if caller is not None and caller.module is frame.module:  # a re-entrant checkpoint's first pass
                frame.reasons = caller.reasons
            return in_frame(frame, call)
        finally:
            THREAD.where, THREAD.blocks = where, blocks


class Checkpoints(Part):
    @instead_of(*CHECKPOINT_SET_UP, traceable=True)
    def _set_up(self, set_up: Function, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return set_up(self._repeatable(function), *args, **kwargs)

    @instead_of(*REENTRANT_CHECKPOINT, traceable=True)
    def _forward(self, forward: Function, ctx: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return forward(ctx, self._repeatable(function), *args, **kwargs)

    @transparent
    def _repeatable(self, function: Function) -> Function:
        if is_tracing():
            return function
        # Both passes must run the same casts, so neither may find one cached.
        self.run.shared(WeightCache).drop()
        return function if inside_compiled_call() else _AsItFirstRan(function, self.run.cell_mode)
