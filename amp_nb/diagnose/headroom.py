"""Finds the largest value that each module holds in 16 bits, including those that never leave it.

Attention scores are the usual case: they can be near fp16's limit while the module's output is tiny.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.modes import CAST, OpWatcher
from amp_nb.core.context import Context, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.diagnose.trace import UNINITIALISED
from amp_nb.state.containers import HALVES, floats_in

FP16_LIMIT = torch.finfo(torch.float16).max
_PRODUCTS = {"mm", "bmm", "addmm", "mv", "addmv", "dot", "convolution"}
# A mask is filled with a round number, or with its dtype's lowest.
_MASK_VALUES, _MASK_TOLERANCE = (1e4, FP16_LIMIT), 0.005


@dataclass(frozen=True, order=True)
class Peak:
    value: float
    op: str


class PeakWatcher:
    """Watches one forward pass. Use it as a context, with `around` on every module call."""

    def __init__(self, run: Context, is_replay: bool = False) -> None:
        self._run, self._is_replay = run, is_replay
        # In an fp32 run, autocast would put at least the matrix products in 16 bits.
        self._counts_fp32_products = not (is_replay or run.plan.autocast)
        self._watcher = OpWatcher(self._observe)
        self._thread = get_ident()
        self._running: list[nn.Module] = []
        # The result's bounds, and each addend's lowest.
        self._seen: list[tuple[nn.Module, str, list[Tensor]]] = []
        self.overflowed = False  # known once `peaks` has been called

    def __enter__(self) -> None:
        self._watcher.start()

    def __exit__(self, *_: object) -> None:
        self._watcher.stop()

    def around(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if get_ident() != self._thread:
            return proceed(module, args, kwargs)
        self._running.append(module)
        try:
            return proceed(module, args, kwargs)
        finally:
            self._running.pop()

    def peaks(self) -> dict[int, Peak]:
        """By module id, with one wait for each device. Infinite values only set `overflowed`."""
        seen, self._seen = self._seen, []
        by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
        for _, _, bounds in seen:
            by_device[bounds[0].device] += bounds
        values = {device: iter(torch.stack(bounds).tolist()) for device, bounds in by_device.items()}
        found: dict[int, Peak] = {}
        is_masked = False  # from the op that applies a mask until the next product
        for module, op, bounds in seen:
            high, low, *operand_lows = islice(values[bounds[0].device], len(bounds))
            is_masked = op not in _PRODUCTS and (is_masked or any(map(_is_mask, [low, *operand_lows])))
            sizes = [high] if is_masked else [high, -low]
            self.overflowed |= math.inf in sizes
            size = max([0.0, *filter(math.isfinite, sizes)])
            if id(module) not in found or size > found[id(module)].value:
                found[id(module)] = Peak(size, op)
        return found

    def _observe(self, op: Any, args: Args, kwargs: Kwargs, result: object) -> None:
        run, name = self._run, op.overloadpacket.__name__
        if not self._running or op.is_view or name in UNINITIALISED or (run.own_work and not self._is_replay):
            return
        counts_fp32 = self._counts_fp32_products and name in _PRODUCTS
        results = [each for each in floats_in(result) if each.dtype in HALVES or counts_fp32]
        # An op with no float operand makes a constant, such as a bound for clamping.
        if (
            results
            and floats_in((args, kwargs))
            and not name.endswith("_like")
            and not name.startswith("new_")
        ):
            shown = "cast" if op is CAST else name.strip("_")
            addends = floats_in(args[:1] if shown == "baddbmm" else args[:2] if shown == "add" else ())
            with run.working():
                values = results[0].detach()
                lows = [each.detach().min() for each in addends if each.device == values.device]
                self._seen.append((self._running[-1], shown, [values.max(), values.min(), *lows]))


def _is_mask(lowest: float) -> bool:
    return lowest < -1e8 or any(abs(lowest / value + 1) < _MASK_TOLERANCE for value in _MASK_VALUES)
