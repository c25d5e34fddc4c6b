"""Finds, in one replay, every module whose values come near fp16's limit."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_nb.core.context import Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.diagnose.replay import Replay
from amp_nb.precision.fp32_modules import in_frame
from amp_nb.precision.rule.frames import Choices, Fp32, Frame, Function
from amp_nb.precision.rule.ops import run_op
from amp_nb.precision.rule.table import Kind, Op
from amp_nb.precision.scaled_products import is_quantized_linear
from amp_nb.precision.scaling.gradients import largest
from amp_nb.precision.widening import call_in_fp32, operands_of
from amp_nb.state.containers import floats_in, is_readable

NEAR_LIMIT = 2.0**14  # a quarter of fp16's range: another batch may well go beyond it
COMPUTE_NOTHING = (Kind.IGNORED, Kind.VIEW, Kind.CONSTANT)


class Large(NamedTuple):
    value: float
    what: str  # output, input or gradient


class LargeValues:
    """Computes an op again in fp32 if its fp16 result is too large, so that the pass goes on with sound values."""

    def __init__(self, replay: Replay) -> None:
        self.by_module: dict[nn.Module, Large] = {}
        self._replay = replay
        # No op shows what happens in their kernels, so they always run scaled here, and are measured from outside.
        self._quantized = dict.fromkeys(filter(is_quantized_linear, replay.model.modules()), Fp32.VALUES)

    def look(self, choices: Choices) -> None:
        around = self._around if self._quantized else None
        self._replay.forward(torch.float16, self._quantized | choices, run_op=self._run_op, around=around)

    def _note(self, module: nn.Module, output: float, given: float) -> None:
        found = Large(output, "output") if output >= NEAR_LIMIT else Large(given, "input")
        self.by_module[module] = max(found, self.by_module.get(module, found))

    def _around(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        output = proceed(module, args, kwargs)
        if module not in self._quantized or not args:
            return output
        peak, given = (in_frame(None, _finite_peak, [each]) for each in (output, args[0]))
        if max(peak, given) < NEAR_LIMIT:
            return in_frame(None, output.to, args[0].dtype)
        self._note(module, peak, given)
        return output

    def _run_op(self, frame: Frame, op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if op.kind in COMPUTE_NOTHING or frame.level or frame.module is None:
            return run_op(frame, op, function, args, kwargs)
        overwrites = op.in_place and bool(args) and getattr(args[0], "dtype", None) is torch.float16
        intact = (args[0].float(), *args[1:]) if overwrites else args
        result = run_op(frame, op, function, args, kwargs)
        low = next(iter(floats_in(args[0] if overwrites else result)), None)
        if low is None or low.dtype is not torch.float16 or largest([low]) < NEAR_LIMIT:
            return result
        given = _finite_peak([*operands_of(intact, kwargs), *intact, *kwargs.values()])
        wide = call_in_fp32(frame.treatment.device, op, function, intact, kwargs)
        exact = floats_in(intact[0] if overwrites else wide)[0]
        peak = _finite_peak([exact])
        # Whatever is wrong, it is not the range.
        if not exact.max() < math.inf or max(peak, given) < NEAR_LIMIT:
            return result
        # A large value that was only passed on, such as a mask's, is no fault of this op.
        is_its_own = op.kind in (Kind.PRODUCT, Kind.CAST) or peak > 1.01 * given
        if not low.max() < math.inf or (peak >= NEAR_LIMIT and is_its_own):
            self._note(frame.module, peak, given)
            return wide
        return result


def _finite_peak(values: list[Any]) -> float:
    """The largest finite size among tensors and numbers."""
    tensors = {id(each): each for each in values if isinstance(each, Tensor) and is_readable(each)}
    peaks = [each.detach().abs().nan_to_num_(0, 0).max().item() for each in tensors.values()]
    peaks += [abs(each) for each in values if type(each) is float and math.isfinite(each)]
    return max(peaks, default=0.0)
