"""Warns of two uses of a loss that need more digits than 16 bits have: a running sum, and L-BFGS."""

import torch
from torch import Tensor

from amp_nb.compat.autograd import BackwardCall
from amp_nb.core.context import Context, Part
from amp_nb.state.containers import HALVES, is_readable, short_name

CODE = "loss-in-16-bits"
LOST_SHARE = 0.1  # of each term, to the sum's rounding


class LossDtype(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._narrow_loss: torch.dtype | None = None
        self._last_loss = 0.0
        run.events.backward.listen(self._first_pass)
        run.events.update.listen(self._first_update)

    def _first_pass(self, call: BackwardCall) -> None:
        events, loss = self.run.events, call.outputs[0]
        if call.create_graph:
            return
        events.backward.discard(self._first_pass)
        if isinstance(loss, Tensor) and loss.dtype in HALVES and loss.numel() == 1:
            self._narrow_loss = loss.dtype
            events.loss.listen(self._loss)

    def _loss(self, step: int, value: float) -> None:
        self._last_loss = abs(value)

    def _first_update(self, optimizer: torch.optim.Optimizer) -> None:
        run = self.run
        run.events.update.discard(self._first_update)
        if isinstance(optimizer, torch.optim.LBFGS):
            run.findings.note(
                "lbfgs-in-16-bits",
                f"L-BFGS steers by small differences between losses and gradients, which {short_name(run.dtype)} "
                "rounds away, so it can stop early, far above fp32's loss. Check with %%amp compare, or use fp32.",
            )

    def conclude(self, error: BaseException | None) -> None:
        run, dtype = self.run, self._narrow_loss
        if dtype is None or error is not None:
            return
        stalls_at = LOST_SHARE * 2 / torch.finfo(dtype).eps  # terms
        if run.steps < stalls_at:
            return
        if sums := [name for name, value in self._scalars(dtype) if value > stalls_at * self._last_loss > 0]:
            run.findings.warn(
                CODE,
                f"The loss is held in {short_name(dtype)}. {sums[0]} looks like a running sum of it, and is too "
                "coarse to take in further terms. Add up loss.item() or loss.float().",
            )

    def _scalars(self, dtype: torch.dtype) -> list[tuple[str, float]]:
        return [
            (name, abs(value.item()))
            for name, value in list(self.run.cell.variables().items())
            if type(value) is Tensor and value.dtype is dtype and not value.ndim and is_readable(value)
            if not name.startswith("_")
        ]
