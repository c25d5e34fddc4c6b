"""Has a fused optimizer skip its step on the device, as GradScaler does, so that the host waits for no verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amp_nb.core.context import Context
from amp_nb.core.late_reads import LateReads

PROMPT_STEPS = 100  # with no overflow, before verdicts may come late again


def _is_fused(optimizer: Optimizer) -> bool:
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return is_torchs and all(group.get("fused") for group in optimizer.param_groups)


@dataclass
class _Step:
    number: int = 0  # known once it has ended


class DeviceSkips:
    """The monitors take such a step for one that was made. `revise` corrects their count."""

    def __init__(self, run: Context) -> None:
        self._run = run
        self._reads = LateReads(run)
        self._told: Optimizer | None = None  # it has our `found_inf`
        self._step = _Step()
        self._skipped: list[_Step] = []
        self._prompt_until = 0

    def may_be_late(self) -> bool:
        """Not for a while after a late overflow: the next one is then pinned on the batch that caused it."""
        return self._run.backend.asynchronous and self._run.steps >= self._prompt_until

    def overflowed(self, late: bool) -> None:
        if late or not self.may_be_late():
            self._prompt_until = self._run.steps + PROMPT_STEPS

    def suits(self, optimizer: Optimizer) -> bool:
        """Whether `skip_if` can be used for the step that is starting."""
        run = self._run
        if run.plan.device != "cuda" or run.backend.busy_capturing():
            return False
        self.collect()
        return _is_fused(optimizer) and self.may_be_late()

    def skip_if(
        self, optimizer: Optimizer, flags: Sequence[Tensor], then: Callable[..., None] | None = None
    ) -> None:
        """Skip the coming step if the first flag is 1. `then` gets all the flags once they have arrived."""
        vars(optimizer)["found_inf"], self._told = flags[0], optimizer
        self.count(flags, then)

    def count(self, flags: Sequence[Tensor], then: Callable[..., None] | None = None) -> None:
        """The coming step is skipped if the first flag is 1."""
        self._run.events.update_done.listen(self._update_done)
        self._reads.start(flags, partial(self._arrived, self._step, then))

    def collect(self, wait: bool = False) -> None:
        self._take_back()  # from a step that raised
        self._reads.collect(wait)

    def _take_back(self) -> None:
        told, self._told = self._told, None
        if told is not None:
            vars(told).pop("found_inf", None)

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        self._take_back()
        self._step.number, self._step = self._run.steps, _Step()

    def _arrived(self, step: _Step, then: Callable[..., None] | None, flags: list[float]) -> None:
        if flags[0]:
            self._skipped.append(step)
            self.overflowed(late=True)
        if then is not None:
            then(*flags)

    def revise(self, fields: dict[str, Any]) -> None:
        known = fields.get("skipped_at", ())
        if missed := {step.number for step in self._skipped if step.number}.difference(known):
            fields["skipped_at"] = tuple(sorted({*known, *missed}))
            fields["skipped_steps"] = fields.get("skipped_steps", 0) + len(missed)
