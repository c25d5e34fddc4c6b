"""Takes back what an overflowed fp16 forward pass wrote into running statistics.

Skipping the step protects the weights only. Training never reads the statistics, so it would go on looking
fine while evaluation gave NaN.
"""

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import under_torch_func
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.state.models import Model

MAX_UNCHECKED = 64  # forward passes; a check waits for the device


def _tracks_statistics(module: nn.Module) -> bool:
    buffers = dict(module.named_buffers(recurse=False))
    return {"running_mean", "running_var", "num_batches_tracked"} <= buffers.keys()


class _History:
    """The statistics of some layers on one device, as they were before each unchecked forward pass."""

    def __init__(self, layers: list[Any]) -> None:
        self._first = weakref.ref(layers[0])
        self._values: list[Tensor] = [t for each in layers for t in (each.running_mean, each.running_var)]
        self._counts: list[Tensor] = [each.num_batches_tracked for each in layers]
        self.earlier: list[Tensor] = []

    @property
    def is_stale(self) -> bool:
        """Moving a model replaces its buffers."""
        first = self._first()
        return first is None or first.running_mean is not self._values[0]

    def record(self) -> None:
        self.earlier.append(torch.cat(self._values))

    def repair(self) -> bool:
        """Go back to the last finite statistics, if the present ones are not."""
        earlier, self.earlier = self.earlier, []
        if not earlier or _is_finite(torch.cat(self._values)):
            return False
        passes = next((back for back, each in enumerate(reversed(earlier), 1) if _is_finite(each)), 0)
        if not passes:
            return False
        old = earlier[-passes].split([len(each) for each in self._values])
        # Through .data, since a graph that is still needed may have saved the buffers.
        for count, mean, old_mean in zip(self._counts, self._values[::2], old[::2], strict=True):
            if not torch.equal(mean, old_mean.to(mean.dtype)):
                count.data.sub_(passes).clamp_(min=0)
        for buffer, value in zip(self._values, old, strict=True):
            buffer.data.copy_(value)
        return True


def _is_finite(values: Tensor) -> bool:
    return math.isfinite(values.sum(dtype=torch.float32).item())


class RunningStatistics(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._histories: dict[int, list[_History]] = {}
        self._lazy: set[int] = set()  # models with statistics that their first call has yet to make
        self._is_unchecked = False
        self._repairs = 0
        run.events.model.listen(self._new_model)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if not any(map(_tracks_statistics, module.modules())):
            return
        events, histories = self.run.events, self._histories
        if self._check not in events.overflow.listeners:
            self.run.around_outermost.add(self._call)
            events.overflow.listen(self._check, Phase.DIAGNOSE)
            events.update_done.listen(self._update_done, Phase.DIAGNOSE)
        histories[id(module)] = []
        weakref.finalize(module, _forget, weakref.ref(self), id(module))

    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Any) -> Any:
        __tracebackhide__ = True
        histories = self._histories.get(id(module))
        if histories is None or self.run.own_work or under_torch_func() or self.run.backend.busy_capturing():
            return proceed(module, args, kwargs)
        if not module.training:
            self._check()
            return proceed(module, args, kwargs)
        self._record(module, histories)
        output = proceed(module, args, kwargs)
        if not torch.is_grad_enabled():  # no backward pass will judge this one
            self._check()
        return output

    def _record(self, module: nn.Module, histories: list[_History]) -> None:
        if not histories or histories[0].is_stale or id(module) in self._lazy:
            self._check()
            histories[:] = _histories_of(module)
            is_lazy = any(map(nn.parameter.is_lazy, module.buffers()))
            (self._lazy.add if is_lazy else self._lazy.discard)(id(module))
        elif len(histories[0].earlier) >= MAX_UNCHECKED:
            self._check()
        try:
            self.run.own_work = self._is_unchecked = True
            for history in histories:
                history.record()
        finally:
            self.run.own_work = False

    def _update_done(self, optimizer: Any, skipped: bool) -> None:
        if skipped:
            self._check()

    def _check(self, late: bool = False) -> None:
        if not self._is_unchecked:
            return
        run, self._is_unchecked = self.run, False
        with run.working():
            repaired = [each.repair() for group in list(self._histories.values()) for each in group]
        if any(repaired):
            self._repairs += 1
            times = "once" if self._repairs == 1 else f"{self._repairs:,} times"
            run.findings.note(
                "statistics-restored",
                f"A forward pass left BatchNorm's running statistics non-finite {times}, and they were put "
                "back as they were before it. Run %amp why to see the cause.",
            )

    def restore(self) -> None:
        if self._is_unchecked and not self.run.backend.busy_capturing():
            self._check()


def _forget(part_ref: "weakref.ref[RunningStatistics]", key: int) -> None:
    if part := part_ref():
        part._histories.pop(key, None)


def _histories_of(module: nn.Module) -> list[_History]:
    by_device: dict[torch.device, list[Any]] = {}
    layers: list[Any] = list(filter(_tracks_statistics, module.modules()))
    for layer in layers:
        if type(layer.running_mean) is Tensor and not layer.running_mean.is_meta:
            by_device.setdefault(layer.running_mean.device, []).append(layer)
    return [_History(each) for each in by_device.values()]
