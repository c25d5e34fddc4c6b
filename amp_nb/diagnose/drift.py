"""How far 16 bits take a model from fp32: which modules add the error, and which to keep in fp32."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Proceed
from amp_nb.core.naming import Names
from amp_nb.diagnose.inputs import copied
from amp_nb.diagnose.replay import Replay
from amp_nb.precision.fp32_modules import call_in_fp32
from amp_nb.state.containers import HALVES, floats_in, map_tensors

# An output this close to fp32's is as close as the dtype's ordinary rounding leaves a deep model.
TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.03}
MAX_SINGLES = 6
MAX_DOUBLINGS = 5
MAX_PATTERNS = 6


def relative_error(result: Any, exact: Any) -> float:
    """The largest among the outputs: the norm of the difference over the norm of fp32's values."""
    worst = 0.0
    for low, high in zip(floats_in(result), floats_in(exact), strict=False):
        if low.shape == high.shape:
            low, high = low.detach().float(), high.detach().float()
            counted = high.abs() < 1e8  # not a mask
            difference, values = (low - high).where(counted, 0), high.where(counted, 0)
            gap, size = torch.stack([difference.norm(), values.norm()]).tolist()
            worst = max(worst, math.inf if not math.isfinite(gap) else gap / size if size else 0.0)
    return worst


class Drift:
    def __init__(self, replay: Replay, dtype: torch.dtype) -> None:
        self._replay, self._dtype = replay, dtype
        self._device = replay.run.plan.device
        self._input_dtypes: dict[int, list[torch.dtype]] = {}
        self._state = "exact"
        self.added: dict[int, float] = {}  # by module id
        output = replay.forward(dtype, around=self._note_dtypes)
        self._exact = replay.forward(torch.float32, around=self._compare)
        self.error = relative_error(output, self._exact)

    def _note_dtypes(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        if self._is_cast():
            self._input_dtypes.setdefault(id(module), [each.dtype for each in floats_in((args, kwargs))])
        return proceed(module, args, kwargs)

    def _is_cast(self) -> bool:
        return torch.is_autocast_enabled(self._device)

    def _compare(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
    ) -> Any:
        """In the fp32 pass, runs each module's own ops once more in 16 bits, on the same input."""
        if self._state == "trial":  # a child of the module on trial answers for its own error
            return call_in_fp32(self._device, module, args, kwargs, proceed)
        dtypes = self._input_dtypes.pop(id(module), None)
        if dtypes is None:
            return proceed(module, args, kwargs)
        inputs = copied((args, kwargs))
        exact = proceed(module, args, kwargs)
        # A layer's input arrives rounded. A parent's only passes through to its children.
        is_layer = next(module.children(), None) is None
        halves = {
            id(t) for t, was in zip(floats_in(inputs), dtypes, strict=False) if was in HALVES and is_layer
        }

        def as_it_arrives(tensor: Tensor) -> Tensor:
            return tensor.to(self._dtype) if id(tensor) in halves else tensor

        try:
            self._state = "trial"
            with autocast_flags(self._device, True, self._dtype):
                self.added[id(module)] = relative_error(
                    proceed(module, *map_tensors(inputs, as_it_arrives)), exact
                )
        except RuntimeError:  # it cannot run with only its children in fp32
            pass
        finally:
            self._state = "exact"
        return exact

    def error_keeping(self, modules: Sequence[nn.Module]) -> float:
        return relative_error(self._replay.forward(self._dtype, modules), self._exact)

    def smallest_cure(self, names: Names) -> tuple[list[nn.Module], float]:
        """Modules that bring the output within tolerance, none of which can be left out; and its error then."""
        model = self._replay.module
        suspects = [each for each in model.modules() if self.added.get(id(each)) and each is not model]
        suspects.sort(key=lambda each: -self.added[id(each)])
        groups = [
            suspects[: 2**power] for power in range(1, MAX_DOUBLINGS + 1) if 2**power < 2 * len(suspects)
        ]
        keep = self._fewest([*([each] for each in suspects[:MAX_SINGLES]), *groups])
        parents = {id(child): each for each in model.modules() for child in each.children()}
        wider = list({id(each): each for each in (parents[id(module)] for module in keep)}.values())
        is_shorter = len(names.patterns(wider)) + 1 < len(names.patterns(keep))
        if is_shorter and all(each is not model for each in wider) and self._cures(wider):
            keep = wider
        if not 0 < len(names.patterns(keep)) <= MAX_PATTERNS:  # spread thinly: name the model's main parts
            parts = list(model.children())
            keep = self._fewest([parts] if len(parts) <= 2**MAX_DOUBLINGS else []) or [model]
        return keep, self.error_keeping(keep)

    def _cures(self, modules: list[nn.Module]) -> bool:
        # Less than a halving may be luck.
        return bool(modules) and self.error_keeping(modules) <= min(TOLERANCE[self._dtype], self.error / 2)

    def _fewest(self, choices: list[list[nn.Module]]) -> list[nn.Module]:
        """The first choice that cures, without the modules that it can spare."""
        keep = next(filter(self._cures, choices), [])
        for module in keep[::-1]:
            rest = [each for each in keep if each is not module]
            keep = rest if self._cures(rest) else keep
        return keep
