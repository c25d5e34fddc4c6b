"""torch_xla's counts of graphs, without those that amp_nb runs as a model is called, such as the fp32 check's."""

from contextlib import ExitStack

from amp_nb.backends.xla import torch_xla_api
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase


class Counters(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._own_compiles = self._own_launches = 0
        self._before = 0, 0
        run.events.forward.listen(self._open, Phase.SAMPLE)  # after StepMarks has launched the loop's graph

    def install(self, stack: ExitStack) -> None:
        self.run.events.forward.listen(self._close)  # only now, so that it follows every other listener

    def _open(self, *_: object) -> None:
        self._before = torch_xla_api.compiles(), torch_xla_api.launches()

    def _close(self, *_: object) -> None:
        self._own_compiles += torch_xla_api.compiles() - self._before[0]
        self._own_launches += torch_xla_api.launches() - self._before[1]

    def compiles(self) -> int:
        return torch_xla_api.compiles() - self._own_compiles

    def early_launches(self) -> int:
        """Graphs that ran because a value was read, and not because of a sync()."""
        return torch_xla_api.launches() - self._own_launches - torch_xla_api.marks()
