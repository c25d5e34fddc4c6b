"""Decides which batches are checked: each model's first in training and in evaluation, and later ones rarely."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from amp_nb.backends.xla import XlaBackend
from amp_nb.compat.features import Feature
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs
from amp_nb.diagnose.check.checker import Checker
from amp_nb.spec.report import Check
from amp_nb.state.containers import HALVES, holds_state

RECHECKS = (100, 1_000, 10_000, 100_000, 1_000_000)  # calls of one model in one mode
EARLY_RECHECK = 10  # for a model whose first output was one number, or the same number throughout
ALWAYS_CHECKED = 16  # models of one class; after that, only the 32nd, 64th and so on, while all are healthy
XLA_CHECKS = 4  # each compiles a graph


@dataclass(slots=True)
class _Schedule:
    model: "weakref.ref[nn.Module]"
    calls: int = 0
    due: float = 1


def autocast_dtype(run: Context) -> torch.dtype | None:
    """The dtype that the model which is being called will compute in; None if autocast is off for it."""
    if torch.is_autocast_enabled(run.plan.device):
        dtype = torch.get_autocast_dtype(run.plan.device)
        return dtype if dtype in HALVES else None
    return run.dtype if run.plan.request.scope == "model" else None


class FirstBatches(Part):
    needs = (Feature.DIAGNOSIS,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._checker = run.shared(Checker)
        self._schedules: dict[tuple[int, bool], _Schedule] = {}
        self._models_of: Counter[type] = Counter()
        self._troubled: set[type] = set()
        self._checks = 0
        run.events.forward.listen(self._forward)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        key = id(module), module.training and torch.is_grad_enabled()
        schedule = self._schedules.get(key) or self._new_schedule(module, key)
        schedule.calls += 1
        if schedule.calls >= schedule.due and self._checker.can_check_now():
            self._check(schedule, module, args, kwargs)

    def _new_schedule(self, module: nn.Module, key: tuple[int, bool]) -> _Schedule:
        schedules, kind = self._schedules, type(module)
        schedule = schedules[key] = _Schedule(weakref.ref(module, lambda _: schedules.pop(key, None)))
        self._models_of[kind] += 1
        number = self._models_of[kind]
        if number > ALWAYS_CHECKED and number & (number - 1) and kind not in self._troubled:
            schedule.due = RECHECKS[0]
            self._checker.skip(f"only some of the many {kind.__name__} models are checked")
        return schedule

    def _check(self, schedule: _Schedule, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        run, is_first = self.run, schedule.due == 1
        if any(map(nn.parameter.is_lazy, module.parameters())):
            return  # its first call makes its weights
        schedule.due = next((each for each in RECHECKS if each > schedule.calls), float("inf"))
        dtype, weight = autocast_dtype(run), next(module.parameters())
        if dtype is None or weight.device.type != run.plan.device or weight.dtype is torch.float64:
            return
        if isinstance(run.backend, XlaBackend):
            schedule.due, self._checks = float("inf"), self._checks + 1
            if run.backend.is_spmd():
                return self._checker.skip("its graph can crash XLA under SPMD")
            if self._checks > XLA_CHECKS:
                return self._checker.skip("each check compiles a graph on XLA")
        if not is_first and holds_state((args, kwargs)):
            return  # a replay would double a key-value cache that has grown large by now
        outcome = self._checker.check(module, args, kwargs, dtype, run.steps + 1)
        if outcome.status in ("cured", "failed"):
            self._troubled.add(type(module))
        if outcome.status in ("failed", "skipped"):
            schedule.due = float("inf")
        elif outcome.is_constant and is_first and run.plan.device != "xla":
            schedule.due = EARLY_RECHECK

    def frame(self) -> dict[str, Any]:
        return {"check": self._checker.summary()}

    def report(self) -> dict[str, Any]:
        if not self._models_of and any(dtype in ("float16", "bfloat16") for _, dtype in self.run.observed):
            return {"check": Check("skipped", "not checked: no call of an nn.Module with weights was seen")}
        return self.frame()


class NoCheck(Part):
    """Says why a run in 16 bits has no check."""

    def frame(self) -> dict[str, Any]:
        plan = self.run.plan
        why = (
            "--no-check is on" if not plan.request.check else f"{plan.precision} rounds too coarsely to judge"
        )
        return {"check": Check("skipped", f"not checked: {why}")}
