"""Examines a batch, cures what it finds, and keeps the tally that the summary's one line is made from."""

import math
import threading
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.naming import Names
from amp_nb.diagnose.check.examination import Examination, NotFiniteInFp32
from amp_nb.diagnose.check.outputs import Symptom, as_share
from amp_nb.diagnose.check.passes import Passes, unseen
from amp_nb.diagnose.check.search import narrowest_cure
from amp_nb.diagnose.divergence import Divergence
from amp_nb.precision.cures import Cures
from amp_nb.precision.fp32_modules import Choices, Fp32Modules
from amp_nb.precision.fp32_options import fp32_options
from amp_nb.spec.advice import wider_range
from amp_nb.spec.report import Check
from amp_nb.state.rollback import CannotRollBack

CODE = "precision-lost"
ATTEMPTS, XLA_ATTEMPTS = 40, 4  # replays in a search; on XLA each one compiles a graph
MAX_ROUNDS = 3  # one cure may uncover another fault
ORDINARY_DISTANCE = 0.05


@dataclass(frozen=True)
class Outcome:
    status: str  # passed, cured, failed or skipped
    is_constant: bool = False  # the output says nothing yet about the layers before it


class Checker:
    def __init__(self, run: Context) -> None:
        self._run = run
        self._diverging: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._statuses: Counter[str] = Counter()
        self._batches = self._sliced = 0
        self._distance = 0.0
        self._ratio: float | None = None
        self._obstacle = self._failure = ""

    def can_check_now(self) -> bool:
        run = self._run
        busy = run.own_work or under_torch_func() or run.backend.busy_capturing()
        return not busy and threading.get_ident() == run.thread  # a replay borrows the model's attributes

    def check(self, module: nn.Module, args: Args, kwargs: Kwargs, dtype: torch.dtype, step: int) -> Outcome:
        try:
            with unseen(self._run):
                if self._is_diverging(module):
                    raise CannotRollBack("training diverges, as it would in fp32, so nothing was cured")
                outcome = self._check(module, Passes(self._run, module, args, kwargs, dtype), step)
        except NotFiniteInFp32:
            outcome = self._skipped("its output is not finite in fp32 either, so nothing was cured")
        except CannotRollBack as obstacle:
            outcome = self._skipped(str(obstacle))
        except Exception as error:  # the model is the user's, and the real call will raise what is theirs
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100].rstrip('.')}"
            outcome = self._skipped(
                "memory ran out" if is_out_of_memory(error) else f"a replay raised {cause}"
            )
        self._statuses[outcome.status] += 1
        return outcome

    def _is_diverging(self, module: nn.Module) -> bool:
        """Its values outgrow fp16 long before fp32, so a replay would find a cure that helps for a step or two."""
        if (
            module in self._checked
            and module not in self._diverging
            and self._run.shared(Divergence).evidence()
        ):
            self._diverging.add(module)
        self._checked.add(module)
        return module in self._diverging

    def skip(self, obstacle: str) -> None:
        self._statuses[self._skipped(obstacle).status] += 1

    def _skipped(self, obstacle: str) -> Outcome:
        self._obstacle = self._obstacle or obstacle
        return Outcome("skipped")

    def _check(self, module: nn.Module, passes: Passes, step: int) -> Outcome:
        run, status = self._run, "passed"
        on_xla = run.plan.device == "xla"
        # A replay keeps all its activations, for which a run that recomputes them has no room.
        with_backward = not (on_xla or run.recomputes or run.plan.request.recompute)
        attempts = XLA_ATTEMPTS if on_xla else ATTEMPTS
        examination = Examination(passes, with_backward)
        for rounds_left in range(MAX_ROUNDS, -1, -1):
            symptom = examination.agreement.symptom
            if symptom is None:
                self._count(examination)
                return Outcome(status, examination.agreement.is_constant)
            choices = self._search(passes, examination, attempts) if rounds_left else None
            if choices is None or not run.plan.request.heal:
                break
            run.shared(Cures).apply(module, choices, symptom.text, step)
            status = "cured"
            # With no room for another look, the replay that confirmed the cure stands.
            with suppress(CannotRollBack):
                examination = Examination(passes, with_backward)
        assert symptom is not None
        self._warn(module, symptom, choices)
        return Outcome("failed")

    def _search(self, passes: Passes, examination: Examination, attempts: int) -> Choices | None:
        def cures(choices: Choices) -> bool:
            with self._run.shared(Fp32Modules).trying(choices):
                return examination.is_cured()

        return narrowest_cure(passes.model, examination.overflowing, cures, attempts)

    def _count(self, examination: Examination) -> None:
        self._batches += 1
        self._sliced += examination.rows is not None
        if examination.agreement.distance >= self._distance:
            self._distance, self._ratio = examination.agreement.distance, examination.agreement.ratio

    def _warn(self, module: nn.Module, symptom: Symptom, choices: Choices | None) -> None:
        run = self._run
        label = Names(run, module).label(module)
        self._batches += 1
        self._failure = f"{label} does not match fp32, as {symptom.text}"
        if choices is not None:
            advice = (
                f"Add {fp32_options(Names(run, module), choices)} to the %%amp line, or leave out --no-heal."
            )
        else:
            other = wider_range(run.plan.runtime) if run.dtype is torch.float16 else "fp32"
            advice = f"No choice of modules to run in fp32 cured it. Use {other} for this cell."
        run.findings.warn(CODE, f"{self._failure}. {advice}", label)

    def summary(self) -> Check:
        statuses = self._statuses
        if statuses["failed"]:
            return Check("failed", f"failed: {self._failure}", self._batches)
        if not self._batches:
            return Check("skipped", f"not checked: {self._obstacle}" if self._obstacle else "")
        status = "cured" if statuses["cured"] or self._run.shared(Cures).saved else "passed"
        what = f"{self._batches:,} {'batch' if self._batches == 1 else 'batches'}"
        what += f" ({self._sliced:,} by a quarter of its rows)" if self._sliced else ""
        message = f"{status}: within {as_share(self._distance)} of fp32's output on {what}"
        if self._distance > ORDINARY_DISTANCE:
            message += ", which ordinary rounding explains"
        if statuses["skipped"]:
            message += f"; {statuses['skipped']:,} more not checked, as {self._obstacle}"
        ratio = self._ratio if self._ratio is None or math.isfinite(self._ratio) else None
        return Check(status, message, self._batches, self._distance, ratio)
