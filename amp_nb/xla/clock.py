"""Makes a step's time include running its graph, and not only tracing it, without waiting in every step.

A timed step waits for the graph of the step before, just ahead of launching its own. Tracing and running
still overlap, and the time from launch to launch is that of the slower of the two.
"""

from torch import nn

from amp_nb.backends.xla import torch_xla_api
from amp_nb.core.context import Context, Part
from amp_nb.state.models import Model
from amp_nb.xla.step_marks import StepMarks

# Even that wait idles the device during a launch, so a long run is timed in bursts.
PERIOD, BURST = 64, 8


class Clock(Part):
    def __init__(self, run: Context, marks: StepMarks) -> None:
        super().__init__(run)
        self._on_xla = False
        self._waited = self._caught_up = False
        self._compiles, self._launches = torch_xla_api.compiles(), torch_xla_api.launches()
        marks.closing.listen(self._wait)
        run.events.model.listen(self._model)
        run.events.step_ending.listen(self._step_ending)

    def _model(self, module: nn.Module, model: Model) -> None:
        self._on_xla = self._on_xla or any(torch_xla_api.is_xla(weight) for weight in module.parameters())

    def _wait(self) -> None:
        if self.run.steps < PERIOD or self.run.steps % PERIOD < BURST:
            torch_xla_api.wait()
            self._waited = True

    def _step_ending(self) -> None:
        if not self._waited:
            self._wait()
        compiles, launches = torch_xla_api.compiles(), torch_xla_api.launches()
        only_traced = self._on_xla and launches == self._launches
        if compiles != self._compiles or only_traced or not (self._waited and self._caught_up):
            self.run.events.disturbed()
        self._compiles, self._launches = compiles, launches
        self._caught_up, self._waited = self._waited, False
