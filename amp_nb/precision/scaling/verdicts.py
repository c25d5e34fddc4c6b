"""What follows from each backward pass having overflowed or not: the next loss scale, and the steps to skip.

A verdict is a flag on the device, and reading it makes the host wait. It is read as late as GradScaler would read it:
at once as a rule, at the optimizer's step where passes accumulate, and in passing where the optimizer is fused.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_nb.core.context import Context
from amp_nb.precision.scaling.device_skips import DeviceSkips
from amp_nb.precision.scaling.gradients import (
    Factor,
    ScaledGradients,
    all_finite,
    any_of,
    not_finite,
    on_device,
)
from amp_nb.precision.scaling.spoiled import SpoiledLeaves
from amp_nb.spec.loss_scale import MIN_SCALE, LossScale

MAX_UNREAD = 256


@dataclass
class _Unread:
    flag: Tensor
    tensors: list[Tensor]
    losses: list[Tensor]


class Verdicts:
    def __init__(self, run: Context, scale: LossScale) -> None:
        self._run, self.scale = run, scale
        self.spoiled = SpoiledLeaves()
        self.backed_off = False  # whether the last pass lowered the scale
        self._skips = run.shared(DeviceSkips)
        self._unread: list[_Unread] = []  # of the passes since the last optimizer step
        self._passes_since_update = 0
        self._accumulates = self._is_fused = False  # as of the last optimizer step
        self._skipping: Tensor | None = None  # the flag of that step, until the next pass
        self._passes_in_flight = 0  # those whose verdict is on its way to the host
        self._device_scale: tuple[float, Tensor] | None = None  # the host's scale, and the device's later one

    def begin_pass(self, accumulates: bool) -> None:
        self.backed_off, self._skipping = False, None
        self._passes_since_update += accumulates
        if self.spoiled and accumulates:
            self.spoiled.before_pass()

    def may_be_late(self) -> bool:
        is_worth_it = (self._accumulates or self._is_fused) and len(self._unread) < MAX_UNREAD
        return is_worth_it and self.scale.known and self._skips.may_be_late()

    def scale_in_use(self) -> Factor:
        known = self._device_scale
        return known[1] if known and known[0] == self.scale.value else self.scale.value

    def leave_on_device(self, flag: Tensor, gradients: ScaledGradients, outputs: Sequence[object]) -> None:
        gradients.zero_if(flag)
        losses = [output.detach() for output in outputs if isinstance(output, Tensor)]
        self._unread.append(_Unread(flag, gradients.tensors, losses))

    def overflowed(
        self, used: float, tensors: list[Tensor], is_scales_fault: bool, late: bool = False
    ) -> None:
        """A loss that is itself not finite is no fault of the scale."""
        self.spoiled.add(tensors)
        if is_scales_fault:
            before = self.scale.value
            self.scale.overflowed(used)
            self.backed_off = self.scale.value < before
        self._skips.overflowed(late)
        self._run.events.overflow(late)

    def read(self) -> None:
        """Wait for all that are still on the device."""
        self._skips.collect(wait=True)
        self._device_scale = None
        if not self._unread:
            return
        unread, self._unread, used = self._unread, [], self.scale.value
        for verdict, flag in zip(unread, torch.stack([each.flag for each in unread]).tolist(), strict=True):
            if flag:
                self.overflowed(used, verdict.tensors, all_finite(verdict.losses), late=True)
            else:
                self.scale.succeeded(used)
        self._run.loss_scale = self.scale.value

    def host_must_skip(self, optimizer: Optimizer) -> bool:
        """For the step that is starting. A fused optimizer is given the flag instead, and skips by itself."""
        if self._passes_since_update:
            self._accumulates, self._passes_since_update = self._passes_since_update > 1, 0
        self._is_fused = self._skips.suits(optimizer)
        passes = self.scale.clean_passes + self._passes_in_flight + len(self._unread)
        may_grow = self.scale.dynamic and passes >= self.scale.growth_interval  # which only the host does
        if self._unread and self._is_fused and not (self.spoiled or may_grow):
            self._skip_on_device(optimizer)
        elif self._skipping is not None and self._is_fused:  # another optimizer for the same passes
            self._skips.skip_if(optimizer, [self._skipping])
        else:
            self.read()
            return bool(self._skipping) or (bool(self.spoiled) and self.spoiled.used_by(optimizer))
        return False

    def _skip_on_device(self, optimizer: Optimizer) -> None:
        """The device backs the scale off too, so no result depends on how far it lags behind the host."""
        unread, self._unread = self._unread, []
        with self._run.working():
            flag = self._skipping = torch.stack([verdict.flag for verdict in unread]).max()
            broken = any_of([not_finite(loss) for verdict in unread for loss in verdict.losses])
            is_scales_fault = flag if broken is None else flag * (1 - broken.to(flag.device))
            if self.scale.dynamic:
                used = on_device(self.scale_in_use(), flag.device)
                lowered = (used * self.scale.backoff_factor).clamp_(min=MIN_SCALE)
                self._device_scale = self.scale.value, torch.where(is_scales_fault > 0, lowered, used)
        self._passes_in_flight += len(unread)
        self._skips.skip_if(optimizer, [flag, is_scales_fault], partial(self._arrived, len(unread)))

    def _arrived(self, passes: int, overflowed: float, is_scales_fault: float) -> None:
        self._passes_in_flight -= passes
        if overflowed:
            self.overflowed(self.scale.value, [], bool(is_scales_fault), late=True)
            self._run.loss_scale = self.scale.value
        else:
            self.scale.clean_passes += passes
