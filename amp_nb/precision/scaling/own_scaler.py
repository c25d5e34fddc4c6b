"""Watches a GradScaler of the cell's own, so that no loss is scaled twice and its skips are counted."""

from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.patches import instead_of
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.precision.scaling.device_skips import DeviceSkips


def uses_own_scaler(run: Context) -> bool:
    return run.shared(OwnScaler).used is not None


class OwnScaler(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self.active = False  # from the cell's scale() to its update()
        self.used: GradScaler | None = None
        self._updates = 0
        self._loss: torch.Tensor | None = None
        self._skips = run.shared(DeviceSkips)

    @instead_of(GradScaler, "scale")
    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            self.active, self._loss = True, outputs if isinstance(outputs, torch.Tensor) else None
            if self.used is None:
                self.run.events.backward.listen(self._backward, Phase.SAVE)
                self.run.events.update.listen(self._count_update)
            self.used = scaler
        return scale(scaler, outputs)

    @instead_of(GradScaler, "step")
    def _step(
        self, step: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        updates = self._updates
        result = step(scaler, optimizer, *args, **kwargs)
        if scaler.is_enabled() and self._updates == updates:
            self.run.events.update_done(optimizer, True)
        return result

    @instead_of(GradScaler, "update")
    def _update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.active = False
        update(*args, **kwargs)

    def _backward(self, call: BackwardCall) -> None:
        call.unscaled_loss, self._loss = self._loss, None

    def _count_update(self, optimizer: object) -> None:
        self._updates += 1

    def must_skip(self, optimizer: Optimizer) -> bool:
        """A GradScaler always calls a fused optimizer, which then skips by itself."""
        found = getattr(optimizer, "found_inf", None) if self.used else None
        if not isinstance(found, torch.Tensor):
            return False
        if found.is_cuda and not self.run.backend.busy_capturing():
            self._skips.collect()
            self._skips.count([found])
        return found.is_cpu and bool(found)

    def restore(self) -> None:
        self._skips.collect(wait=True)

    def revise(self, fields: dict[str, Any]) -> None:
        self._skips.revise(fields)  # here for all who use it, as every run has this part

    def report(self) -> dict[str, Any]:
        try:
            return {"loss_scale": self.used.get_scale()} if self.used else {}
        except RuntimeError:  # the scale is on a device that has failed
            return {}
