"""Makes step times the device's and not only the tracer's, without making the loop wait for each step.

A timed step waits for the graph of the step before, just ahead of launching its own. Tracing and running
still overlap, and the time from launch to launch is that of the slower of the two.
"""

from typing import Any

from torch import nn

from amp_nb.backends.xla import lazy
from amp_nb.engine.context import Context, Part
from amp_nb.probes.xla.marks import Marks

# Even that wait idles the device during a launch, so a long run is timed in bursts.
PERIOD, BURST = 64, 8


class Clock(Part):
    def __init__(self, run: Context, marks: Marks) -> None:
        super().__init__(run)
        self._on_xla = False
        self._waited = self._caught_up = False
        self._compiles, self._launches = lazy.compiles(), lazy.launches()
        marks.closing.append(self._wait)
        run.events.model.append(self._model)
        run.events.step_ending.append(self._step_ending)

    def _model(self, module: nn.Module, model: Any) -> None:
        self._on_xla = self._on_xla or any(lazy.is_xla(weight) for weight in module.parameters())

    def _wait(self) -> None:
        if self.run.steps < PERIOD or self.run.steps % PERIOD < BURST:
            lazy.wait()
            self._waited = True

    def _step_ending(self) -> None:
        if not self._waited:
            self._wait()
        compiles, launches = lazy.compiles(), lazy.launches()
        only_traced = self._on_xla and launches == self._launches
        if compiles != self._compiles or only_traced or not (self._waited and self._caught_up):
            self.run.untimed = True
        self._compiles, self._launches = compiles, launches
        self._caught_up, self._waited = self._waited, False
