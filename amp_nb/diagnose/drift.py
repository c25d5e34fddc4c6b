"""How far 16 bits take a model from fp32: which modules add the error, and which to keep in fp32."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.modules import is_leaf
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.module_calls import THREAD
from amp_nb.diagnose.distance import Output, are_finite, distance, sample
from amp_nb.diagnose.replay import Replay
from amp_nb.diagnose.search import ATTEMPTS, narrowest_cure
from amp_nb.precision.fp32_modules import Fp32Modules, in_frame
from amp_nb.precision.rule.frames import Choices, Fp32, Frame
from amp_nb.state.containers import HALVES, floats_in, holds_state, map_tensors
from amp_nb.state.random_state import RandomState
from amp_nb.state.saved_state import SavedState

# An output this close to fp32's is as close as the dtype's ordinary rounding leaves a deep model.
TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.03}


def _error(result: object, exact: list[Output]) -> float:
    outputs = sample(result)
    return math.inf if are_finite(exact) and not are_finite(outputs) else distance(outputs, exact) or 0.0


class Drift:
    def __init__(self, replay: Replay, dtype: torch.dtype) -> None:
        self._replay, self._dtype = replay, dtype
        self._device = replay.run.plan.device
        self._input_dtypes: dict[int, list[torch.dtype]] = {}
        self._state = "exact"
        self.added: dict[int, float] = {}  # by module id
        output = replay.forward(dtype, around=self._note_dtypes)
        self._exact = sample(replay.forward(torch.float32, around=self._compare))
        self.error = _error(output, self._exact)

    def _note_dtypes(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if self._is_cast() and not self._replay.run.shared(Fp32Modules).level_of(module):
            self._input_dtypes.setdefault(id(module), [each.dtype for each in floats_in((args, kwargs))])
        return proceed(module, args, kwargs)

    def _is_cast(self) -> bool:
        return torch.is_autocast_enabled(self._device)

    def _compare(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        """In the fp32 pass, runs each module's own ops once more in 16 bits, on the same input."""
        if self._state == "trial":  # a child of the module on trial answers for its own error
            with autocast_flags(self._device, False):
                return in_frame(
                    Frame(THREAD.frame.treatment, None, Fp32.WHOLE), proceed, module, args, kwargs
                )
        dtypes = self._input_dtypes.pop(id(module), None)
        if dtypes is None:
            return proceed(module, args, kwargs)
        # A layer's input arrives rounded. A parent's only passes through to its children.
        is_layer = is_leaf(module)
        inputs = floats_in((args, kwargs))
        halves = {id(each) for each, was in zip(inputs, dtypes, strict=False) if was in HALVES and is_layer}

        def as_it_arrives(tensor: Tensor) -> Tensor:
            return tensor.to(self._dtype if id(tensor) in halves else tensor.dtype, copy=True)

        own_args, own_kwargs = map_tensors((args, kwargs), as_it_arrives, _stateful(args, kwargs))
        trial = self._trial(module, own_args, own_kwargs, proceed)
        exact = proceed(module, args, kwargs)
        if trial is not None:
            self.added[id(module)] = _error(trial, sample(exact))
        return exact

    def _trial(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> list[Tensor] | None:
        """It leaves a key-value cache and the random streams as they were, for the fp32 call that follows."""
        backend = self._replay.run.backend
        rollback = SavedState([*_stateful(args, kwargs), vars(module)], library_depth=3, opens_modules=False)
        random_state = RandomState.capture(backend)
        try:
            self._state = "trial"
            with autocast_flags(self._device, True, self._dtype):
                return floats_in(in_frame(Frame(THREAD.frame.treatment, None), proceed, module, args, kwargs))
        except RuntimeError:  # it cannot run with only its children in fp32
            return None
        finally:
            self._state = "exact"
            rollback.restore()
            random_state.restore(backend)

    def error_with(self, choices: Choices) -> float:
        return _error(self._replay.forward(self._dtype, choices), self._exact)

    def smallest_cure(self) -> tuple[Choices, float]:
        """What to run in fp32 to bring the output within tolerance, and the output's error then."""
        model = self._replay.model
        choices = narrowest_cure(model, self._cures, ATTEMPTS) or {model: Fp32.WHOLE}
        return choices, self.error_with(choices)

    def _cures(self, choices: Choices) -> bool:
        # Less than a halving may be luck.
        return self.error_with(choices) <= min(TOLERANCE[self._dtype], self.error / 2)


def _stateful(args: Args, kwargs: Kwargs) -> tuple[object, ...]:
    return tuple(each for each in (*args, *kwargs.values()) if holds_state(each))
