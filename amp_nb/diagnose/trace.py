"""Follows non-finite values from op to op, back to the one that made them."""

import bisect
import math
import sys
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import in_backward, next_node_number, running_node_number
from amp_nb.compat.modes import CAST, OpWatcher
from amp_nb.compat.tensors import base_of
from amp_nb.core import naming
from amp_nb.diagnose.distance import highest
from amp_nb.diagnose.replay import replayed
from amp_nb.precision.scaling.gradients import largest
from amp_nb.state.containers import HALVES, floats_in, map_tensors, to_fp32

# Their results hold whatever was in the memory.
UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
# Their first argument gives a shape or a place, and no values.
OVERWRITING = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones"}
MAX_OPS = 200_000


@dataclass(frozen=True)
class Site:
    op: str  # empty for a value that no op made: an input or a weight
    callers: tuple[weakref.ref[nn.Module], ...] = ()  # weak, because a trace can outlive its model
    line: naming.Line | None = None

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        """Those that were running, outermost first."""
        return tuple(module for each in self.callers if (module := each()) is not None)


@dataclass(frozen=True)
class Origin:
    """Where a non-finite value came from."""

    site: Site
    order: int
    kind: str  # NaN, inf or -inf
    dtype: torch.dtype
    in_fp32: float | None = None  # the largest magnitude that the op gives in fp32, if that is finite
    backward: bool = False
    is_weight: bool = False

    @property
    def overflowed(self) -> bool:
        return self.in_fp32 is not None and self.in_fp32 > torch.finfo(self.dtype).max

    @property
    def rank(self) -> tuple[bool, int]:
        """-inf is often a mask, so anything else is blamed before it."""
        return self.kind == "-inf", self.order


def kind_of(tensor: Tensor) -> str | None:
    """The worst that a tensor holds; None when it is finite."""
    values = tensor.detach()
    high, low = torch.stack(
        [highest(values), values.min() if values.device.type == "xla" else values.amin()]
    ).tolist()
    if math.isnan(high) or math.isnan(low):
        return "NaN"
    return "inf" if high == math.inf else "-inf" if low == -math.inf else None


class Trace:
    """A context in which every op's result is read. A -inf that the code asks for is no fault."""

    def __init__(self) -> None:
        self.first_in_backward: Origin | None = None
        self._watcher = OpWatcher(self._observe)
        # By tensor id. Each new tensor passes through here, so a reused id is overwritten.
        self._origins: dict[int, Origin | None] = {}
        self._masks: set[int] = set()
        self._numbers: list[int] = []  # of autograd nodes, beside the forward ops that made them
        self._sites: list[Site] = []

    def __enter__(self) -> None:
        self._watcher.start()

    def __exit__(self, *_: object) -> None:
        self._watcher.stop()

    def origin_of(self, value: Any) -> Origin | None:
        return _first([self._origins.get(_traced_id(each)) for each in floats_in(value)])

    def _observe(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name, outputs = op.overloadpacket.__name__, floats_in(result)
        if not outputs or len(self._sites) > MAX_OPS:
            return
        inputs = floats_in((args[name in OVERWRITING :], kwargs))
        site = self._site("cast" if op is CAST else name.strip("_"))
        kinds = [None if name in UNINITIALISED else kind_of(each) for each in outputs]
        inherited = _first([self._known(each, site, outputs) for each in inputs]) if any(kinds) else None
        asked_for = any(id(each) in self._masks for each in inputs) or any(
            isinstance(each, float) and math.isinf(each) for each in (*args, *kwargs.values())
        )
        for output, kind in zip(outputs, kinds, strict=True):
            origin = inherited if kind else None
            if (
                kind == "inf"
                and inherited is not None
                and inherited.kind == "-inf"
                and output.dtype in HALVES
            ):
                own = self._made_here(site, kind, output, op, args, kwargs)
                origin = own if own.overflowed else inherited
            elif kind and origin is None and (kind == "NaN" or not asked_for):
                origin = self._made_here(site, kind, output, op, args, kwargs)
            self._record(output, origin, is_mask=bool(kind) and origin is None)
            if origin is not None and origin.backward and self.first_in_backward is None:
                self.first_in_backward = origin
            if kind and name.endswith("_") and (base := base_of(output)) is not None:
                self._record(base, origin, is_mask=origin is None)

    def _site(self, op: str) -> Site:
        if in_backward():
            number = running_node_number()
            index = bisect.bisect_right(self._numbers, -1 if number is None else number)
            return self._sites[index] if index < len(self._sites) else Site(op)
        callers = tuple(map(weakref.ref, naming.running_modules()))
        site = Site(op, callers, naming.users_line(until=replayed.__name__))
        self._numbers.append(next_node_number())  # its node was made just before it ran
        self._sites.append(site)
        return site

    def _record(self, tensor: Tensor, origin: Origin | None, is_mask: bool) -> None:
        self._origins[id(tensor)] = origin
        (self._masks.add if is_mask else self._masks.discard)(id(tensor))

    def _known(self, tensor: Tensor, site: Site, outputs: list[Tensor]) -> Origin | None:
        if id(tensor) not in self._origins and not any(tensor is each for each in outputs):
            kind = kind_of(tensor)
            origin = None
            if kind == "NaN" or (kind == "inf" and tensor.ndim):
                is_weight = isinstance(tensor, nn.Parameter)
                # A buffer may have been spoiled by the very fault that is being looked for.
                order = -1 if is_weight else sys.maxsize
                origin = Origin(replace(site, op=""), order, kind, tensor.dtype, is_weight=is_weight)
            self._record(tensor, origin, is_mask=bool(kind) and origin is None)
        return self._origins.get(id(tensor))

    def _made_here(
        self, site: Site, kind: str, output: Tensor, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Origin:
        in_fp32 = _in_fp32(op, args, kwargs) if output.dtype in HALVES else None
        return Origin(site, len(self._sites) + len(self._origins), kind, output.dtype, in_fp32, in_backward())


def _traced_id(tensor: Tensor) -> int:
    """An XLA tensor is a wrapper, and a watcher is shown the tensor inside it."""
    if tensor.device.type != "xla":
        return id(tensor)
    shown: list[int] = []
    watcher = OpWatcher(lambda op, args, kwargs, result: shown.append(id(args[0])))
    watcher.start()
    try:
        tensor.clone()
    finally:
        watcher.stop()
    return shown[-1] if shown else id(tensor)


def _first(origins: list[Origin | None]) -> Origin | None:
    return min(filter(None, origins), key=lambda origin: origin.rank, default=None)


def _in_fp32(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    name = op.overloadpacket.__name__
    if op is CAST or name == "copy_":
        peak = largest([args[name == "copy_"].float().nan_to_num(0, 0, 0)])
    elif name.endswith("_") or "out" in kwargs or torch.Tag.nondeterministic_seeded in op.tags:
        return None  # its input is gone, or a second run would draw random numbers
    else:
        try:
            args, kwargs = map_tensors((args, kwargs), lambda each: to_fp32(each).clone())
            if kwargs.get("dtype") in HALVES:
                kwargs = {**kwargs, "dtype": torch.float32}
            peak = largest(floats_in(op(*args, **kwargs))[:1])
        except RuntimeError:  # a kernel with no fp32 form
            return None
    return peak if math.isfinite(peak) else None
