"""Watches a GradScaler of the cell's own, so that no loss is scaled twice and its skips are counted."""

from typing import Any

import torch
from torch.amp import GradScaler

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.compiler import never_compiled
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.precision.scaling.device_skips import DeviceSkips

_SCALE: Patch["OwnScaler"] = Patch(GradScaler, "scale")
_STEP: Patch["OwnScaler"] = Patch(GradScaler, "step")
_UPDATE: Patch["OwnScaler"] = Patch(GradScaler, "update")


@_SCALE.stand_in
@never_compiled
def scale(self: GradScaler, outputs: Any) -> Any:
    if _SCALE.owner is not None and self.is_enabled():
        _SCALE.owner.scales(self, outputs)
    return _SCALE.original(self, outputs)


@_STEP.stand_in
@never_compiled
def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    part = _STEP.owner
    updates = part.updates if part else 0
    result = _STEP.original(self, optimizer, *args, **kwargs)
    if part is not None and self.is_enabled() and part.updates == updates:
        part.run.events.update_done(optimizer, True)
    return result


@_UPDATE.stand_in
@never_compiled
def update(self: GradScaler, new_scale: Any = None) -> None:
    if _UPDATE.owner is not None:
        _UPDATE.owner.active = False
    _UPDATE.original(self, new_scale)


def uses_own_scaler(run: Context) -> bool:
    return run.shared(OwnScaler).used is not None


class OwnScaler(Part):
    patches = (_SCALE, _STEP, _UPDATE)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.active = False  # from the cell's scale() to its update()
        self.used: GradScaler | None = None
        self.updates = 0
        self._loss: torch.Tensor | None = None
        self._skips = run.shared(DeviceSkips)

    def scales(self, scaler: GradScaler, outputs: Any) -> None:
        self.active, self._loss = True, outputs if isinstance(outputs, torch.Tensor) else None
        if self.used is None:
            self.run.events.backward.listen(self._backward, Phase.SAVE)
            self.run.events.update.listen(self._count_update)
        self.used = scaler

    def _backward(self, call: BackwardCall) -> None:
        call.unscaled_loss, self._loss = self._loss, None

    def _count_update(self, optimizer: Any) -> None:
        self.updates += 1
        # A fused optimizer is always called, and skips on the device. Its scaler has no host-side verdict.
        found = getattr(optimizer, "found_inf", None)
        if not isinstance(found, torch.Tensor):
            return
        if found.is_cuda and not self.run.backend.busy_capturing():
            self._skips.collect()
            self._skips.count([found])
        elif found.is_cpu and found:
            self.run.skip_update = True

    def restore(self) -> None:
        self._skips.collect(wait=True)

    def revise(self, fields: dict[str, Any]) -> None:
        self._skips.revise(fields)  # here for all who use it, as every run has this part

    def report(self) -> dict[str, Any]:
        try:
            return {"loss_scale": self.used.get_scale()} if self.used else {}
        except RuntimeError:  # the scale is on a device that has failed
            return {}
