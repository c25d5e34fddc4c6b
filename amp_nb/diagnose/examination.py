"""Compares one call of a model with fp32, and finds what cures it if 16 bits break it."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.modules import parameters_of
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.compat.writes import Refused
from amp_nb.core.context import Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.diagnose.distance import Output, are_finite, as_share, distance, sample
from amp_nb.diagnose.replay import Replay
from amp_nb.diagnose.search import Remedy, Works, choices_for, cure_by_range, find_cure
from amp_nb.precision.rule.frames import Choices, Frame, Function, Origin
from amp_nb.precision.rule.ops import run_op
from amp_nb.precision.rule.table import Kind, Op
from amp_nb.state.containers import HALVES, short_name
from amp_nb.state.reachable import CannotRepeat

# A model that is this close to fp32 needs no floor to clear it.
CLOSE = {torch.float16: 0.008, torch.bfloat16: 0.02}
LARGE = 0.1  # no floor makes this distance ordinary
SOUND = 0.5  # a cure for an overflow or an error has to come at least this close
# Healthy models stay under about 5 times the floor's distance, and broken ones start at about 10.
FAILING_RATIO, CURED_RATIO = 8.0, 3.0
NEGLIGIBLE = 0.001  # added to the floor's distance, which may be zero


class NotFiniteInFp32(CannotRepeat):
    def __init__(self) -> None:
        super().__init__("its output is not finite in fp32 either")


@dataclass(frozen=True)
class Verdict:
    distance: float | None = None
    floor: float | None = None  # the distance when only the layers' products are rounded
    fault: str = ""  # completes "..., because"
    remedies: tuple[Remedy, ...] = ()  # together they cure the fault, as a replay has confirmed

    @property
    def ratio(self) -> float | None:
        return (
            None if self.distance is None or self.floor is None else self.distance / (self.floor + NEGLIGIBLE)
        )


class Examination:
    """What the model raises in fp32 too, this raises."""

    def __init__(self, replay: Replay, dtype: torch.dtype) -> None:
        self._replay, self._dtype, self._name = replay, dtype, short_name(dtype)
        self._looks_inside = False
        self._exact = self._sample(torch.float32)
        if [each.shape.numel() for each in self._exact] == [1]:
            self._looks_inside = True
            self._exact = self._sample(torch.float32)
        self._floor: float | None = None
        self._layers: list[nn.Module] = []  # whose products the floor rounds, in the order of their calls
        self._distance: float | None = None  # with the latest cure that worked
        if not are_finite(self._exact):
            raise NotFiniteInFp32

    def _sample(self, dtype: torch.dtype, choices: Choices | None = None, **options: Any) -> list[Output]:
        """A model that returns only a loss is judged by its last layer's output too, as errors cancel in a mean."""
        last: list[Tensor] = []

        def around(module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
            output = proceed(module, args, kwargs)
            last[:] = (
                [output] if type(output) is Tensor and output.numel() > 1 and parameters_of(module) else last
            )
            return output

        output = self._replay.forward(
            dtype, choices, around=around if self._looks_inside else None, **options
        )
        return sample((output, *(each.detach() for each in last)))

    def failure(self) -> Verdict | None:
        """Looks only for an error, or an output that is not finite."""
        low = self._outputs(None)
        return self._cured(low, self._runs_soundly, by_range=True) if isinstance(low, str) else None

    def verdict(self) -> Verdict:
        low = self._outputs(None)
        if isinstance(low, str):
            return self._cured(low, self._runs_soundly, by_range=True)
        gap = distance(low, self._exact)
        # An infinity may end as a finite value, after tanh or argmax.
        may_hide_one = self._dtype is torch.float16 and (gap is None or gap > LARGE)
        if may_hide_one and (
            remedies := cure_by_range(self._replay, partial(self._is_within, limit=(gap or 0) / 4))
        ):
            return Verdict(self._distance, None, "a value inside it overflowed in fp16", remedies)
        if gap is None or gap <= CLOSE[self._dtype]:
            return Verdict(gap)
        if (distance(self._sample(torch.float32), self._exact) or 0) > NEGLIGIBLE:
            raise CannotRepeat("two passes in fp32 give different results")
        verdict = Verdict(gap, self._measure_floor())
        fault = f"its output was {as_share(gap)} away from fp32's"
        if (verdict.ratio or 0) > FAILING_RATIO:
            return self._cured(fault, self._is_near_floor, by_range=math.isinf(gap))
        # Such as a year that was not normalised, or a target that varies little around a large value.
        for layers in ([self._layers[0]], [self._layers[-1]]) if gap > LARGE and self._layers else ():
            if self._is_within(choices := choices_for(layers), gap / 4):
                return Verdict(self._distance, None, fault, (Remedy(choices, fault),))
        return verdict

    def _cured(self, fault: str, works: Works, by_range: bool) -> Verdict:
        remedies = find_cure(self._replay, works, fault, by_range and self._dtype is torch.float16)
        return Verdict(self._distance if remedies else None, self._floor, fault, remedies)

    def _outputs(self, choices: Choices | None, **options: Any) -> list[Output] | str:
        """In 16 bits; or else what went wrong."""
        try:
            outputs = self._sample(self._dtype, choices, **options)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, CannotRepeat | Refused):
                raise
            return f"it raised {type(error).__name__} in {self._name}, and not in fp32"
        return outputs if are_finite(outputs) else f"its output was not finite in {self._name}"

    def _is_within(self, choices: Choices, limit: float) -> bool:
        outputs = self._outputs(choices)
        gap = math.inf if isinstance(outputs, str) else distance(outputs, self._exact)
        if is_within := (gap or 0) <= limit:
            self._distance = gap
        return is_within

    def _runs_soundly(self, choices: Choices) -> bool:
        return self._is_within(choices, SOUND)

    def _is_near_floor(self, choices: Choices) -> bool:
        return self._is_within(
            choices, max(CURED_RATIO * ((self._floor or 0) + NEGLIGIBLE), CLOSE[self._dtype])
        )

    def _measure_floor(self) -> float | None:
        """No cure that keeps the layers in 16 bits can come closer to fp32 than this."""
        outputs = self._outputs({}, run_op=self._widening_each_result)
        self._floor = 0.0 if isinstance(outputs, str) else distance(outputs, self._exact)
        return self._floor

    def _widening_each_result(
        self, frame: Frame, op: Op, function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        frame.treatment.has_rule = True
        result = run_op(frame, op, function, args, kwargs)
        is_new = op.kind not in (Kind.IGNORED, Kind.VIEW) and not op.in_place and not frame.is_in_function()
        if not (is_new and isinstance(result, Tensor) and result.dtype in HALVES):
            return result
        if op.kind is Kind.PRODUCT and frame.module is not None:
            self._layers.append(frame.module)
        frame.set_origin(wide := result.float(), Origin.ACTIVATION)
        return wide
