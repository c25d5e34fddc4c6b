"""Skips the optimizer step after an fp16 overflow when no loss scaler is there to do it."""

from torch.optim import Optimizer

from amp_nb.core.context import Context, Part
from amp_nb.precision.scaling.gradients import any_of, not_finite
from amp_nb.state.optimizer_state import weights_of


class UnscaledOverflow(Part):
    """fp16 with no loss scaling: nothing else would keep a non-finite gradient from the weights."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        run.events.update.listen(self._update)

    def _update(self, optimizer: Optimizer) -> None:
        run = self.run
        if run.skip_update or run.uses_own_scaler or run.backend.busy_capturing():
            return
        run.skip_update = has_non_finite_gradient(optimizer)


def has_non_finite_gradient(optimizer: Optimizer) -> bool:
    weights = weights_of(optimizer)
    flag = any_of([not_finite(each.grad) for each in weights if each.grad is not None and not each.is_meta])
    return flag is not None and bool(flag.item())
