"""The scaler of a run in which amp_nb scales no loss."""

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from amp_nb.core.scaler import Scaler
from amp_nb.precision.scaling.device_skips import DeviceSkips
from amp_nb.precision.scaling.gradients import any_of, not_finite
from amp_nb.precision.scaling.own_scaler import OwnScaler, uses_own_scaler
from amp_nb.state.optimizer_state import weights_of


class NoScaling(Scaler):
    """In fp16 it still skips a step that overflowed, as nothing else would keep that from the weights."""

    def must_skip(self, optimizer: Optimizer) -> bool:
        run = self.run
        if uses_own_scaler(run):
            return run.shared(OwnScaler).must_skip(optimizer)
        # L-BFGS calls its closure many times in a step, and cannot skip one.
        if run.dtype is not torch.float16 or isinstance(optimizer, LBFGS) or run.backend.busy_capturing():
            return False
        skips, flag = run.shared(DeviceSkips), _flag_of(optimizer)
        if flag is not None and skips.suits(optimizer) and flag.is_cuda:
            skips.skip_if(optimizer, [flag])
            return False
        if overflowed := bool(flag):
            skips.overflowed(late=False)
        return overflowed


def has_non_finite_gradient(optimizer: Optimizer) -> bool:
    return bool(_flag_of(optimizer))


def _flag_of(optimizer: Optimizer) -> Tensor | None:
    weights = weights_of(optimizer)
    return any_of([not_finite(each.grad) for each in weights if each.grad is not None and not each.is_meta])
