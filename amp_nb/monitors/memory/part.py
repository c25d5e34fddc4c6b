"""Follows the device's memory, and reports what a step keeps in it. An ordinary step runs none of this."""

import weakref
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from torch import nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.features import Feature
from amp_nb.compat.out_of_memory import out_of_memory_behind, requested_bytes
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.monitors.memory import shortage
from amp_nb.monitors.memory.estimate import Step, estimate
from amp_nb.monitors.memory.passes import Pass, Passes
from amp_nb.monitors.memory.resident import Resident, expected, measure, weights_in
from amp_nb.monitors.series import Series
from amp_nb.spec.policy import POLICIES
from amp_nb.state.models import Model

ESTIMATED = ("fp32", "bf16", "fp16", "bf16-true", "fp16-true", "fp16-master")
MEASURED_UPDATES = 4  # after each new model: a step may have several optimizers


class Memory(Part):
    needs = (Feature.MEMORY_VIEW,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._passes = Passes(run)
        self._series = Series()
        self._most: int | None = None
        self._resident = Resident()
        self._other: int | None = None  # what the device held besides, as the first model was called
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updates_left = 0
        self._started = False
        self._parts: dict[str, int] | None = None
        self._estimated: tuple[object, dict[str, Any]] = None, {}
        run.events.model.listen(self._new_model)
        run.events.tick.listen(self._sample, Phase.SAVE)
        self._measure_next_step()

    def install(self, stack: ExitStack) -> None:
        if not self._started:
            self._started = True
            self.run.backend.reset_peak_memory()

    def _sample(self) -> None:
        memory = self.run.backend.memory()
        if memory is not None:
            self._most = max(memory, self._most or 0)
            self._series.add(self.run.steps, memory)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights:
            self._measure_next_step()

    def _measure_next_step(self) -> None:
        events = self.run.events
        self._updates_left = MEASURED_UPDATES
        events.forward.listen(self._forward)
        events.backward_done.listen(self._backward_done)
        events.update_done.listen(self._update_done)

    def _forward(self, *_: object) -> None:
        self.run.events.forward.discard(self._forward)
        held = self._measure().size()
        if self._other is None and (now := self.run.backend.memory_now()) is not None:
            self._other = max(0, now - held - sum(self._wide_copies()))

    def _backward_done(self, call: BackwardCall) -> None:
        if call.accumulate_grad:
            self.run.events.backward_done.discard(self._backward_done)
            self._measure()

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        self._optimizers.add(optimizer)
        if not skipped:
            self._measure()
            self._updates_left -= 1
        if self._updates_left <= 0:
            self.run.events.update_done.discard(self._update_done)
            self.run.events.backward_done.discard(self._backward_done)

    def _measure(self) -> Resident:
        run, optimizers = self.run, self._known_optimizers()
        with run.working():
            weights = weights_in(run.models.with_weights(), optimizers)
            now = measure(weights, optimizers, run.plan.device, reads_gradients=not run.trains_on_threads)
        self._resident = self._resident.or_larger(now)
        return now

    def _known_optimizers(self) -> list[Optimizer]:
        """Those that have stepped; before that, the cell's own for these models."""
        if self._optimizers:
            return list(self._optimizers)
        weights = set(map(id, weights_in(self.run.models.with_weights(), [])))
        named = (x for x in list(self.run.cell.variables().values()) if issubclass(type(x), Optimizer))
        return [each for each in named if weights.intersection(map(id, weights_in([], [each])))]

    def _wide_copies(self) -> tuple[int, int]:
        return self._resident.wide_copies(self.run.plan.policy, on_host=self.run.plan.device == "cpu")

    def conclude(self, error: BaseException | None) -> None:
        run, passes, resident = self.run, self._passes, self._resident
        try:
            self._sample()
        except RuntimeError:
            if error is None:  # otherwise the device failed, and the cell's own error says how
                raise
        failure = out_of_memory_behind(error)
        passes.close(requested_bytes(failure) if failure else None)
        seen, (originals, master) = passes.largest, self._wide_copies()
        self._parts = {
            "weights": resident.weights.size() + originals,
            "gradients": resident.gradients.size(),
            "optimizer": resident.state.size() + master,
            "activations": seen.activations if seen else 0,
        }
        details: dict[str, Any] = {"is_peak": run.backend.keeps_peak, "blocks": passes.block_count}
        if failure is not None:
            details["ran_out"] = True
            advice = shortage.WITHOUT_A_STEP
            if seen is not None:
                step = self._step(seen, failed=True)
                advice = shortage.advice(run, failure, step, seen, self._other or 0, passes.block_count)
            run.findings.warn("out-of-memory", f"The cell ran out of memory. {advice}")
        elif seen is not None and (seen.trains or not resident.gradients.size()):
            if self._estimated[0] != (seen, resident):  # a decorated step may conclude many times
                self._estimated = (seen, resident), self._estimates(self._step(seen, failed=False))
            details |= {**self._estimated[1], "batch": list(seen.batch)}
        run.details["memory"] = details

    def _step(self, seen: Pass, failed: bool) -> Step:
        run, resident = self.run, self._resident
        if failed and seen.trains and not self._optimizers:
            optimizers = self._known_optimizers()
            weights = weights_in(run.models.with_weights(), optimizers)
            resident = expected(resident, weights, optimizers, run.plan.device)
        return Step(
            run.plan.policy,
            seen.trace.ops,
            resident,
            seen.trace.model_returned_at,
            on_host=run.plan.device == "cpu",
            gradients_in_forward=self._passes.gradients_in_forward,
            gradients_in_backward=self._passes.gradients_in_backward,
        )

    def _estimates(self, step: Step) -> dict[str, Any]:
        plan, other = self.run.plan, self._other or 0
        possible = (x for x in ESTIMATED if plan.runtime.support(POLICIES[x].compute) != "unavailable")
        names = dict.fromkeys([*possible, plan.precision])
        can_recompute = self._passes.block_count > 0 and any(op.has_backward for op in step.ops)
        found = {
            (name, recompute): estimate(step, POLICIES[name], recompute)
            for name in names
            for recompute in ([False, True] if can_recompute else [False])
        }
        recomputed = self.run.recomputes and can_recompute
        rows = [
            {"precision": name, "recompute": recompute, **asdict(each), "peak": each.peak + other}
            for (name, recompute), each in found.items()
        ]
        tensors = found[plan.precision, recomputed].peak
        return {"tensors": tensors, "other": other, "recomputed": recomputed, "estimates": rows}

    def frame(self) -> dict[str, Any]:
        self.run.details.setdefault("memory", {})["is_peak"] = self.run.backend.keeps_peak
        return {"memory_bytes": self._most, "memory": self._series.points()}

    def report(self) -> dict[str, Any]:
        return {**self.frame(), "memory_parts": self._parts if any((self._parts or {}).values()) else None}

    def revise(self, fields: dict[str, Any]) -> None:
        """Compiled code and XLA show no allocations, but their graph says what it saves for backward."""
        parts, totals = fields.get("memory_parts"), fields.get("op_totals")
        if parts and totals and (totals.saved_bytes or 0) > 2 * parts["activations"] + self._held_outside():
            parts["activations"] = totals.saved_bytes
            self.run.details["memory"].pop("estimates", None)
            self.run.details["memory"].pop("tensors", None)

    def _held_outside(self) -> int:
        """The bytes of the batch, or of the data set that it is a view of, which the graph saves too."""
        largest = self._passes.largest
        values = {use.value for op in largest.trace.ops for use in op.inputs} if largest else set()
        return sum(each.count * each.width for each in values if each.is_external and not each.is_weight)
