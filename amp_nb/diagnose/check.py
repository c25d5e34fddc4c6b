"""The fp32 check: a second opinion on each model's first batch, in training and in evaluation."""

import math
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.backends.xla import XlaBackend
from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.features import Feature
from amp_nb.compat.modules import has_lazy_weights, weights_in
from amp_nb.compat.tensors import sum_of_versions
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.naming import Names
from amp_nb.diagnose.distance import as_share
from amp_nb.diagnose.divergence import Divergence
from amp_nb.diagnose.examination import LARGE, Examination, Verdict
from amp_nb.diagnose.repeats import Repeats
from amp_nb.diagnose.replay import Call, Replay, unseen, why_not
from amp_nb.diagnose.search import Remedy, choices_in
from amp_nb.precision.cures import Cures
from amp_nb.precision.fp32_modules import Fp32Modules
from amp_nb.precision.fp32_options import fp32_options
from amp_nb.spec.report import FOR_SIBLINGS, Check
from amp_nb.state.carried import carried_by, carry
from amp_nb.state.containers import holds_state, is_readable

RECHECKS = (100, 1_000, 10_000, 100_000, 1_000_000)  # calls of one model in one mode
GROWTH = 16  # a batch whose values are this many times larger than the checked ones is checked too
MORE_VALUES = 4  # and so is one with this many times as many values, as a solve or a sum magnifies rounding
ALWAYS_CHECKED = 16  # models of one class; after that, only the 32nd, the 64th and so on
XLA_CHECKS = 4  # each compiles a graph


def can_replay_now(run: Context) -> bool:
    busy = run.own_work or under_torch_func() or run.backend.busy_capturing()
    return not busy and threading.get_ident() == run.thread  # a replay borrows the model's attributes


def apply_remedies(run: Context, module: nn.Module, remedies: tuple[Remedy, ...], step: int) -> None:
    for remedy in remedies:
        for_siblings = f"{FOR_SIBLINGS}{remedy.reason}" if remedy.measured is not None else remedy.reason
        reasons = {x: remedy.reason if x is remedy.measured else for_siblings for x in remedy.choices}
        run.shared(Cures).apply(module, remedy.choices, remedy.reason, step, reasons)


def options_for(run: Context, module: nn.Module, remedies: tuple[Remedy, ...]) -> str:
    return str(fp32_options(Names(run, module), choices_in(remedies)))


@dataclass(slots=True)
class _Schedule:
    model: "weakref.ref[nn.Module]"
    calls: int = 0
    due: float = 1
    largest_input: float = 1.0  # of the checked batches
    most_values: int = 0


class FirstBatches(Part):
    needs = (Feature.DIAGNOSIS,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._schedules: dict[tuple[int, bool], _Schedule] = {}
        self._models_of: Counter[type] = Counter()
        self._verdicts: list[Verdict] = []
        self._recalled = self._replays = 0  # verdicts from earlier cells, and checks of this run's own
        self._obstacles: list[str] = []
        self._failure = ""
        self._is_fp16, self._backward = run.dtype is torch.float16, run.events.backward
        run.events.forward.listen(self._forward)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        key = id(module), module.training and torch.is_grad_enabled()
        schedule = self._schedules.get(key) or self._new_schedule(module, key)
        if schedule.due == math.inf:
            return
        schedule.calls += 1
        first = args[0] if args else next(iter(kwargs.values()), None)
        size, count = self._size_of(first), first.numel() if isinstance(first, Tensor) else 0
        has_grown = (
            GROWTH * schedule.largest_input < size < math.inf
            or 0 < MORE_VALUES * schedule.most_values <= count
        )
        if not ((schedule.calls >= schedule.due or has_grown) and can_replay_now(self.run)):
            return
        is_first = schedule.due == 1
        if is_first and has_lazy_weights(module):
            return
        schedule.due = next((each for each in RECHECKS if each > schedule.calls), math.inf)
        schedule.largest_input = max(schedule.largest_input, size if size < math.inf else 0)
        schedule.most_values = max(schedule.most_values, count)
        if not self._check(Call(module, args, kwargs), is_first, schedule) or self.run.plan.device == "xla":
            schedule.due = math.inf

    def _size_of(self, value: object) -> float:
        """Its largest magnitude; or zero where reading that would add a wait to a loop that has none."""
        if type(value) is not Tensor or not is_readable(value) or under_torch_func():
            return 0.0
        waits_anyway = self._is_fp16 and not (self._backward.has_happened or torch.is_grad_enabled())
        if not (value.is_cpu or (waits_anyway and value.is_cuda and can_replay_now(self.run))):
            return 0.0
        try:
            self.run.own_work = True
            return max(map(abs, map(float, value.detach().aminmax())))
        finally:
            self.run.own_work = False

    def _new_schedule(self, module: nn.Module, key: tuple[int, bool]) -> _Schedule:
        schedules, kind = self._schedules, type(module)
        schedule = schedules[key] = _Schedule(weakref.ref(module, lambda _: schedules.pop(key, None)))
        self._models_of[kind] += 1
        number = self._models_of[kind]
        if number > ALWAYS_CHECKED and number.bit_count() > 1 and not self.run.cures:
            schedule.due = RECHECKS[0]
            self._skip(f"only some of the many {kind.__name__} models are checked")
        return schedule

    def _skip(self, obstacle: str) -> bool:
        self._obstacles += [obstacle] * (obstacle not in self._obstacles)
        return False

    def _check(self, call: Call, is_first: bool, schedule: _Schedule) -> bool:
        """Returns whether it is worth checking this model again later."""
        run, device = self.run, self.run.plan.device
        if obstacle := self._obstacle(call.module):
            return self._skip(obstacle)
        if not is_first and (holds_state(call.arguments) or run.shared(Divergence).evidence()):
            return True  # a replay would double a key-value cache, and no cure helps training that diverges
        dtype, learnt = torch.get_autocast_dtype(device), run.models.learnt(call.module)
        scale = int(math.log(schedule.largest_input, GROWTH))
        edition = _edition_of(call.module, is_first and not self._backward.has_happened)
        key = FirstBatches, dtype, scale, edition, *_options_that_matter(run)
        earlier, values = learnt.get(key, (None, 0))
        if is_first and earlier and schedule.most_values < MORE_VALUES * max(values, 1) and not run.debug:
            schedule.most_values = max(schedule.most_values, values)
            self._verdicts.append(earlier)
            self._recalled += 1
            return True
        self._replays += 1
        try:
            with unseen(run):
                replay = Replay(run, call)
                verdict = Examination(replay, dtype).verdict()
                run.shared(Repeats).learn_from(replay)
        except Exception as error:  # the model is the user's, and the real call will raise what is theirs
            return self._skip(why_not(error))
        if verdict.fault and not (verdict.remedies and run.plan.request.heal):
            return self._fail(call.module, verdict)
        apply_remedies(run, call.module, verdict.remedies, run.steps + 1)
        if verdict.distance is None:
            return self._skip("it returns no floating-point tensor of a fixed shape")
        self._verdicts.append(replace(verdict, remedies=()))
        if call.module not in run.shared(Fp32Modules).uncompiled:  # which a later cell has to find out again
            learnt[key] = self._verdicts[-1], schedule.most_values
        return True

    def _obstacle(self, module: nn.Module) -> str:
        run, device = self.run, self.run.plan.device
        if not torch.is_autocast_enabled(device):
            return "the cell switches autocast off"
        weights = (x for x in module.parameters() if x.dtype is not torch.float64 and x.device.type == device)
        is_offloaded = "forward" in vars(module)  # a hook for offloading replaces it
        if next(weights, None) is None and not is_offloaded:
            return f"the model has no weights on {device} that autocast would cast"
        if isinstance(run.backend, XlaBackend) and run.backend.is_spmd():
            return "its graph can crash XLA under SPMD"
        return "each check compiles a graph on XLA" if device == "xla" and self._replays >= XLA_CHECKS else ""

    def _fail(self, module: nn.Module, verdict: Verdict) -> bool:
        run = self.run
        label = Names(run, module).label(module)
        self._failure = f"{label} does not match fp32, as {verdict.fault}"
        options = options_for(run, module, verdict.remedies)
        if options:
            advice = f"Add {options} to the %%amp line, or leave out --no-heal."
        elif verdict.remedies:
            advice = "Leave out --no-heal, or run the model uncompiled."
        else:
            advice = "No choice of modules to run in fp32 cured it. Use fp32 for this cell."
        run.findings.warn("precision-lost", f"{self._failure}. {advice}", label)
        return False

    def conclude(self, error: BaseException | None) -> None:
        for model in self.run.models.with_weights() if self._backward.has_happened else ():
            _edition_of(model, may_be_new=False)

    def frame(self) -> dict[str, Any]:
        verdicts = self._verdicts
        if self._failure:
            return {"check": Check("failed", f"failed: {self._failure}", len(verdicts) + 1)}
        if not verdicts:
            return {
                "check": Check("skipped", f"not checked: {self._obstacles[0]}" if self._obstacles else "")
            }
        worst = max(verdicts, key=lambda each: each.distance or 0)
        gap = worst.distance or 0.0
        batches = "the first batch" if len(verdicts) == 1 else f"{len(verdicts):,} batches"
        batches += " of an earlier cell" if self._recalled == len(verdicts) else ""
        status = "cured" if self.run.shared(Cures).has_any else "passed"
        message = f"{status}: output within {as_share(gap)} of fp32's on {batches}"
        if gap > LARGE:
            status, message = "skipped", f"inconclusive: output {as_share(gap)} away from fp32's on {batches}"
        if worst.floor is not None:
            message += f"; rounding only the layers' products gives {as_share(worst.floor)}"
        elif self._obstacles:
            message += f"; not all checked, as {self._obstacles[0]}"
        return {"check": Check(status, message, len(verdicts), gap, worst.ratio)}

    def report(self) -> dict[str, Any]:
        if not self._models_of and any(dtype in ("float16", "bfloat16") for _, dtype in self.run.observed):
            return {"check": Check("skipped", "not checked: no call of an nn.Module with weights was seen")}
        return self.frame()


def _edition_of(model: nn.Module, may_be_new: bool) -> int:
    """Counts the times that its weights were changed outside a run's training, as by `load_state_dict`."""
    versions = sum_of_versions(
        x for x in weights_in(model) if not (nn.parameter.is_lazy(x) or x.is_inference())
    )
    carried = carried_by(model)
    edition = carried.edition + (may_be_new and versions != carried.versions)
    carry(model, replace(carried, edition=edition, versions=versions))
    return edition


def _options_that_matter(run: Context) -> tuple[object, ...]:
    request = run.plan.request
    return (
        run.plan.precision,
        run.plan.emulate,
        request.heal,
        request.compile,
        *request.keep_fp32,
        None,
        *request.fp32_ops,
    )


class NoCheck(Part):
    """Says why a run in 16 bits has no check."""

    def frame(self) -> dict[str, Any]:
        plan = self.run.plan
        why = (
            "--no-check is on" if not plan.request.check else f"{plan.precision} rounds too coarsely to judge"
        )
        return {"check": Check("skipped", f"not checked: {why}")}
