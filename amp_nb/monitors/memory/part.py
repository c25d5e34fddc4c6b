"""Follows the device's memory, and measures what a step keeps in it. An ordinary step runs none of this."""

import weakref
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, in_backward
from amp_nb.compat.compiler import is_compiled
from amp_nb.compat.features import Feature
from amp_nb.compat.out_of_memory import out_of_memory_behind
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs, Phase, StepKind
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.monitors.memory import advice, resident
from amp_nb.monitors.memory.trace import Pass, Trace
from amp_nb.monitors.series import Series
from amp_nb.state.models import Model
from amp_nb.state.small_batches import SmallBatches, batch_shape


class Memory(Part):
    """Weights, gradients and optimizer state are measured directly, and activations while ops are being sampled."""

    needs = (Feature.MEMORY_VIEW,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._series = Series()
        self._most: int | None = None
        self._started = False
        self._resident = {"weights": 0, "gradients": 0, "optimizer": 0}  # each at its largest
        self._other: int | None = None  # what the device held besides, as the first model was called
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that have been measured
        self._batch: tuple[int, ...] = ()
        self._trace: Trace | None = None
        self._largest: Pass | None = None
        self._advised: tuple[object, str] = None, ""
        run.events.tick.listen(self._sample, Phase.SAVE)
        run.events.model.listen(self._new_model)
        if run.plan.device != "xla":  # its tensors have no memory until the compiler gives them some
            run.events.op.listen(self._op)
        self._listen()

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
            self._listen()

    def _listen(self) -> None:
        """Each of these stops listening once it has measured what it needs."""
        events = self.run.events
        events.forward.listen(self._first_forward)
        events.forward.listen(self._note_batch)
        events.backward_done.listen(self._first_backward_done)
        events.update_done.listen(self._update_done)

    def _first_forward(self, *_: object) -> None:
        self.run.events.forward.discard(self._first_forward)
        held = self._measure()
        if self._other is None and (now := self.run.backend.memory_now()) is not None:
            self._other = max(0, now - held)

    def _note_batch(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if self.run.steps > 2:
            self.run.events.forward.discard(self._note_batch)
        if not self.run.own_work:
            self._batch = batch_shape((args, kwargs))

    def _first_backward_done(self, call: BackwardCall) -> None:
        if call.accumulate_grad:
            self.run.events.backward_done.discard(self._first_backward_done)
            self._measure()

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        if optimizer in self._optimizers:  # every optimizer of the step has had its turn
            self.run.events.update_done.discard(self._update_done)
        elif not skipped:
            self._optimizers.add(optimizer)
            self._measure()

    def _measure(self) -> int:
        with self.run.working():
            now = resident.measure(self.run, list(self._optimizers))
        self._resident = {part: max(size, self._resident[part]) for part, size in now.items()}
        return sum(now.values())

    def _op(self, op: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        if self._trace is None:
            if THREAD.where != INSIDE or in_backward():
                return
            self._trace, events = Trace(self.run.plan.device, self._batch), self.run.events
            events.forward_done.listen(self._forward_done)
            events.backward_done.listen(self._backward_done, Phase.SAVE)
            events.step.listen(self._step)
        self._trace.add(op, args, kwargs, result)

    def _forward_done(self, module: nn.Module, output: Any) -> None:
        if self._trace is not None and not self.run.own_work:
            self._trace.name_outputs(output)
            if not self._trace.builds_graph:
                self._close_trace()

    def _backward_done(self, call: BackwardCall) -> None:
        if not call.create_graph:
            self._close_trace()

    def _step(self, kind: StepKind, count: int) -> None:
        if count >= 2:  # the sampling of ops has ended
            self._close_trace()

    def _close_trace(self, failed: bool = False) -> None:
        trace, self._trace, events = self._trace, None, self.run.events
        events.forward_done.discard(self._forward_done)
        events.backward_done.discard(self._backward_done)
        events.step.discard(self._step)
        if trace is None:
            return
        done = trace.finish(self.run.models.with_weights(), failed)
        if failed or self._largest is None or _rank(done) >= _rank(self._largest):
            self._largest = done
            if done.trains and not failed:
                self.run.shared(SmallBatches).learn(done.batch, done.activations)

    def conclude(self, error: BaseException | None) -> None:
        run = self.run
        try:
            self._sample()
        except RuntimeError:
            if error is None:  # otherwise the device failed, and the cell's own error says how
                raise
        failure = out_of_memory_behind(error)
        self._close_trace(failed=failure is not None)
        seen = self._largest
        details: dict[str, Any] = {"other": self._other, "ran_out": failure is not None}
        if seen is not None:
            details |= {"batch": list(seen.batch), "largest": seen.largest}
        if failure is not None:
            run.findings.warn("out-of-memory", f"The cell ran out of memory. {self._after(failure)}")
        elif seen is not None:
            if self._advised[0] != (seen, self._resident):  # a decorated step may conclude many times
                self._advised = (
                    (seen, self._resident),
                    advice.to_save_memory(run, self._parts(), seen, seen.batch),
                )
            details["advice"] = self._advised[1]
        run.details["memory"] = details

    def _after(self, error: BaseException) -> str:
        if self._largest is None:
            return advice.WITHOUT_A_STEP
        failure = self.run.shared(advice.Failure)
        failure.read(error)
        room = (self._most or 0) - (self._other or 0)
        return advice.after_failure(self.run, self._parts(), self._largest, failure, room)

    def _parts(self) -> dict[str, int]:
        return {**self._resident, "activations": self._largest.activations if self._largest else 0}

    def frame(self) -> dict[str, Any]:
        self.run.details.setdefault("memory", {})["is_peak"] = self.run.backend.keeps_peak
        return {"memory_bytes": self._most, "memory": self._series.points()}

    def report(self) -> dict[str, Any]:
        return {**self.frame(), "memory_parts": self._parts() if any(self._parts().values()) else None}

    def revise(self, fields: dict[str, Any]) -> None:
        """Compiled code and XLA show no allocations, but their graph says what it saves for backward."""
        parts, totals = fields.get("memory_parts"), fields.get("op_totals")
        if not (parts and totals) or (totals.saved_bytes or 0) <= parts["activations"]:
            return
        modules = (each for model in self.run.models.with_weights() for each in model.modules())
        if self._largest is None or any(map(is_compiled, modules)):
            parts["activations"] = totals.saved_bytes
            self.run.details["memory"] |= {"largest": [], "advice": ""}


def _rank(each: Pass) -> tuple[bool, bool, int]:
    """A pass that ran out of memory and was repeated with checkpoints gives way to the next, which has them."""
    return each.trains, each.checkpoints, each.activations
