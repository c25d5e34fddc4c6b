"""Follows the device's memory, and measures what a step keeps in it. An ordinary step runs none of this."""

import weakref
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from amp_nb.compat.compiler import is_compiled
from amp_nb.compat.out_of_memory import out_of_memory_behind
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.monitors.memory import advice, resident
from amp_nb.monitors.op_sample import Sampled
from amp_nb.monitors.series import Series
from amp_nb.state.models import Model


class Memory(Part):
    """Weights, gradients and optimizer state are measured directly. The activations come from the op sample."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._series = Series()
        self._most: int | None = None
        self._started = False
        self._weights = self._trainable = 0  # bytes, of the models
        self._stepped: dict[str, int] = {}  # the parts that the optimizers know of
        self._other: int | None = None  # what the device held besides, as the first model was called
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that have been measured
        self._sampled = run.shared(Sampled)
        run.events.tick.listen(self._sample, Phase.SAVE)
        run.events.model.listen(self._new_model)
        run.events.update_done.listen(self._update_done)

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
        """Each of these stops listening once it has measured what it needs."""
        if model.has_weights:
            self.run.events.forward.listen(self._first_forward)
            self.run.events.update_done.listen(self._update_done)

    def _first_forward(self, *_: object) -> None:
        self.run.events.forward.discard(self._first_forward)
        self._weights, self._trainable = resident.of_models(self.run)
        if self._other is None and (now := self.run.backend.memory_now()) is not None:
            self._other = max(0, now - self._weights)

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        if optimizer in self._optimizers:  # every optimizer of the step has had its turn
            self.run.events.update_done.discard(self._update_done)
        elif not skipped:
            self._optimizers.add(optimizer)
            self._stepped = resident.of_optimizers(list(self._optimizers), self.run.plan.device)

    def conclude(self, error: BaseException | None) -> None:
        run, seen, failure = self.run, self._sampled.sample.memory, out_of_memory_behind(error)
        try:
            self._sample()
        except RuntimeError:
            if error is None:  # otherwise the device failed, and the cell's own error says how
                raise
        details: dict[str, Any] = {"other": self._other}
        if seen is not None:
            details |= {"batch": list(seen.batch), "largest": seen.largest}
        if failure is not None:
            failed = run.shared(advice.Failure)
            failed.read(failure)
            room = (self._most or 0) - (self._other or 0)
            cure = advice.after_failure(run, self._parts(), seen, failed, room)
            unrelated = (self._other or 0) - 3 * self._trainable  # less any gradients and Adam's state
            if run.plan.device != "cpu" and unrelated > 2 * sum(self._parts().values()):
                cure = advice.HELD_BEFORE
            run.findings.warn("out-of-memory", f"The cell ran out of memory. {cure}")
            details["ran_out"] = seen is not None and failed.batch in ((), seen.batch)
        elif seen is not None:
            details["advice"] = advice.to_save_memory(run, self._parts(), seen, seen.batch)
        run.details["memory"] = details

    def _parts(self) -> dict[str, int]:
        sample, stepped = self._sampled.sample, self._stepped
        return {
            "weights": max(self._weights, stepped.get("weights", 0)),
            "gradients": stepped.get("gradients", self._trainable * sample.trains),
            "optimizer": stepped.get("optimizer", 0),
            "activations": sample.memory.activations if sample.memory else 0,
        }

    def frame(self) -> dict[str, Any]:
        self.run.details.setdefault("memory", {})["is_peak"] = self.run.backend.keeps_peak
        return {"memory_bytes": self._most, "memory": self._series.points()}

    def report(self) -> dict[str, Any]:
        parts, sample = self._parts(), self._sampled.sample
        saved = (sample.fields["op_totals"].saved_bytes or 0) if sample.fields else 0
        modules = (each for model in self.run.models.with_weights() for each in model.modules())
        # Compiled code and XLA show no allocations, but their graph says what it saves for backward.
        if saved > parts["activations"] and (sample.memory is None or any(map(is_compiled, modules))):
            parts["activations"] = saved
            self.run.details["memory"] |= {"largest": [], "advice": ""}
        return {**self.frame(), "memory_parts": parts if any(parts.values()) else None}
