"""Skips the optimizer step after an fp16 overflow when no loss scaler is there to do it."""

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from amp_nb.core.context import Context, Part
from amp_nb.precision.scaling.device_skips import DeviceSkips
from amp_nb.precision.scaling.gradients import any_of, not_finite
from amp_nb.precision.scaling.own_scaler import uses_own_scaler
from amp_nb.state.optimizer_state import weights_of


class UnscaledOverflow(Part):
    """fp16 with no loss scaling: nothing else would keep a non-finite gradient from the weights."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        run.events.update.listen(self._update)

    def _update(self, optimizer: Optimizer) -> None:
        run = self.run
        # L-BFGS calls its closure many times in a step, and cannot skip one.
        if (
            run.skip_update
            or uses_own_scaler(run)
            or isinstance(optimizer, LBFGS)
            or run.backend.busy_capturing()
        ):
            return
        skips, flag = run.shared(DeviceSkips), _flag_of(optimizer)
        if flag is not None and skips.suits(optimizer) and flag.is_cuda:
            skips.skip_if(optimizer, [flag])
        elif flag:
            run.skip_update = True
            skips.overflowed(late=False)


def has_non_finite_gradient(optimizer: Optimizer) -> bool:
    return bool(_flag_of(optimizer))


def _flag_of(optimizer: Optimizer) -> Tensor | None:
    weights = weights_of(optimizer)
    return any_of([not_finite(each.grad) for each in weights if each.grad is not None and not each.is_meta])
