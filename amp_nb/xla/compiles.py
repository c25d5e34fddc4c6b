"""Counts the graphs that a run compiles, and names the likely cause when that does not stop."""

from collections import deque
from contextlib import ExitStack
from typing import Any

from torch import nn

from amp_nb.backends.xla import torch_xla_api
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs, StepKind
from amp_nb.state.containers import tensors_in
from amp_nb.xla.counters import Counters
from amp_nb.xla.step_marks import Boundary, StepMarks

# A healthy loop compiles in its first steps, and again for a short last batch and around an evaluation.
FIRST_ITERATIONS = 2
WINDOW, TOO_MANY_IN_WINDOW, TOO_MANY_IN_ALL = 5, 4, 12
MANY_SHAPES = 3
_OTHER_CAUSES = (
    "Look for a slice at a new offset (slice on the CPU), a Python number that changes (pass it as a tensor), "
    "a boolean mask (use torch.where), or a branch."
)


class _Iterations:
    """Which of a loop's latest iterations compiled."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.count = self.late = 0
        self.recent: deque[bool] = deque(maxlen=WINDOW)
        self._compiles = self._counters.compiles()

    def end_one(self) -> None:
        before, self._compiles = self._compiles, self._counters.compiles()
        self.count += 1
        if self.count > FIRST_ITERATIONS:
            self.recent.append(self._compiles > before)
            self.late += self._compiles > before

    @property
    def keeps_compiling(self) -> bool:
        return sum(self.recent) >= TOO_MANY_IN_WINDOW or self.late >= TOO_MANY_IN_ALL


class Compiles(Part):
    def __init__(self, run: Context, marks: StepMarks, counters: Counters) -> None:
        super().__init__(run)
        self._marks, self._counters = marks, counters
        self._count = 0
        self._seen: int | None = None  # torch_xla's counter when last read; None while the run is stopped
        self._training, self._evaluation = _Iterations(counters), _Iterations(counters)
        self._last_step = 0
        self._shapes: dict[tuple[int, ...], None] = {}  # of the model's input, while it keeps compiling
        self._reads_at_forward = self._early_reads = 0
        marks.boundary.listen(self._boundary)
        run.events.forward.listen(self._forward)
        run.events.step.listen(self._step)

    def install(self, stack: ExitStack) -> None:
        self._seen = self._counters.compiles()
        stack.callback(self._pause)
        stack.callback(self._marks.finish)  # here, so that its graph is counted

    def _pause(self) -> None:
        self._take_count()
        self._seen = None

    def _take_count(self) -> None:
        if self._seen is not None:
            before, self._seen = self._seen, self._counters.compiles()
            was_cleared = self._seen < before
            self._count += torch_xla_api.compiles() if was_cleared else self._seen - before

    @property
    def _is_suspect(self) -> bool:
        return any(self._training.recent) or any(self._evaluation.recent)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self._take_count()
        self._reads_at_forward = self._counters.early_launches()
        if self._is_suspect and len(self._shapes) < 32:
            first = next(tensors_in((args, kwargs)), None)
            if first is not None and not first.is_nested:
                self._shapes[tuple(first.shape)] = None

    def _boundary(self, kind: Boundary, value: object) -> None:
        if kind == "evaluation":
            self._judge(self._evaluation)
        elif kind == "update" and self._counters.early_launches() > self._reads_at_forward:
            self._early_reads += 1
            self._reads_at_forward = self._counters.early_launches()

    def _step(self, kind: StepKind, count: int) -> None:
        # The first step is announced once for each kind that the loop turns out to be.
        if kind != "forward" and count > self._last_step:
            self._judge(self._training)
        self._last_step = 0 if kind == "forward" else count

    def _judge(self, loop: _Iterations) -> None:
        loop.end_one()
        if loop.keeps_compiling and loop.recent[-1]:
            what = "steps" if loop is self._training else "evaluation batches"
            self.run.findings.warn(
                "xla-recompiles",
                f"XLA compiled a new graph in {loop.late} of the {loop.count - FIRST_ITERATIONS} {what} after "
                f"the first {FIRST_ITERATIONS}, which is far slower than running one. {self._cause()}",
            )

    def _cause(self) -> str:
        if len(self._shapes) >= MANY_SHAPES:
            shapes = ", ".join("×".join(map(str, shape)) for shape in list(self._shapes)[:MANY_SHAPES])
            return f"The model's input changes shape ({shapes}). Pad the batches to one shape, or to a few."
        return _OTHER_CAUSES

    def conclude(self, error: BaseException | None) -> None:
        findings = self.run.findings
        if self._early_reads > max(self.run.steps // 2, FIRST_ITERATIONS):
            findings.note(
                "xla-early-read",
                "A value is fetched between the forward pass and optimizer.step(), so XLA runs part of each "
                "step twice. Move .item(), print and tests on tensors to after the step.",
            )

    def frame(self) -> dict[str, Any]:
        self._take_count()
        return {"compiles": self._count}
