"""Tells training from the validation and sampling in between, so that they stay out of a step's time.

Not every call without gradients is validation: a teacher, a target network or a GAN's generator is part of
the training step. Such calls count as a break in training only if they repeat, or if a model that is being
trained was switched to `eval()` between two steps.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs
from amp_nb.monitors.calls import first_input
from amp_nb.monitors.clock import Clock, Moment

# How many calls of one model in a row, with no batch loaded between them, are a loop of their own.
REPEATS_OF_A_LEARNER, REPEATS_OF_ANY_MODEL = 3, 8
MAX_BREAKS_PER_STEP = 1024


class Break(NamedTuple):
    """A time in which the loop was not training."""

    start: Moment
    end: Moment


@dataclass
class _Evaluation:
    """The calls since the last one that trained."""

    start: Moment
    after_a_training_call: bool  # in the same step
    holds_training_batch: bool  # one was loaded for this step, and none since
    first_wait: float  # for a batch, before the first call
    calls: Counter[int] = field(default_factory=Counter)  # by model
    calls_since_fetch: int = 0
    last_fetch: Moment | None = None  # if one came after the last call
    repeats: bool = False
    switched_to_eval: bool = False
    with_gradients: int | None = None  # the id of the last call's model, if it built a graph
    last_shape: tuple[int, ...] = ()
    inputs_grow: bool = False
    # By the host's clock: from the first call's start to the last one's end, and the loading between them.
    seconds: float = 0.0
    data_seconds: float = 0.0

    @property
    def is_inside_step(self) -> bool:
        return self.after_a_training_call or self.holds_training_batch

    @property
    def is_a_break(self) -> bool:
        return self.repeats or (self.switched_to_eval and not self.is_inside_step)

    def added_to(self, total: dict[str, float]) -> dict[str, float]:
        first = 0.0 if self.is_inside_step else self.first_wait
        return {
            "seconds": total["seconds"] + first + self.seconds,
            "data_seconds": total["data_seconds"] + first + self.data_seconds,
        }


def _called_to_generate() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if {"generate", "sample", "sampling"} & set(frame.f_code.co_name.split("_")):
            return True
        frame = frame.f_back
    return False


class Phases:
    def __init__(self, run: Context, clock: Clock, step_start: Callable[[], Any]) -> None:
        self._run, self._clock, self._step_start = run, clock, step_start
        self.breaks: list[Break] = []  # in the current step. Steps takes them as it ends.
        self._evaluation: _Evaluation | None = None
        self._ended = {"seconds": 0.0, "data_seconds": 0.0}  # the time of the breaks so far
        self._seconds_loading = 0.0  # at the last model call
        self._trained_in = self._fetched_in = -1  # the last step in which each happened
        # The ids of the models that were called with gradients, and whether they train in training mode.
        self._learners: dict[int, bool] = {}
        run.events.model.listen(lambda module, _: self._learners.pop(id(module), None))
        run.events.forward.listen(self._forward)
        run.events.mode.listen(self._mode)

    @property
    def has_built_a_graph(self) -> bool:
        return self._trained_in >= 0

    def _mode(self, module: nn.Module) -> None:
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters()):
            self._learners[id(module)] = module.training or self._learners.get(id(module), False)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        run = self._run
        if run.own_work:
            return
        waited, self._seconds_loading = run.seconds_loading - self._seconds_loading, run.seconds_loading
        if torch.is_grad_enabled() and (module.training or not self._learners.get(id(module))):
            self._trained_in = run.steps
            if self._evaluation is not None:
                self._back_to_training()
        else:
            self._evaluates(module, args, kwargs, waited)

    def _evaluates(self, module: nn.Module, args: Args, kwargs: Kwargs, waited: float) -> None:
        run, seen = self._run, self._evaluation
        if seen is None:
            in_step = self._trained_in == run.steps, self._fetched_in == run.steps
            seen = self._evaluation = _Evaluation(self._clock.now(), *in_step, waited)
            # Only now, so that a loop that does nothing but train pays for none of these.
            run.events.fetch.listen(self._fetch)
            run.events.forward_done.listen(self._forward_done)
            run.events.backward.listen(self._backward)
        else:
            seen.data_seconds += waited
        trains_in_training_mode = self._learners.get(id(module))
        seen.calls[id(module)] += 1
        enough = REPEATS_OF_ANY_MODEL if trains_in_training_mode is None else REPEATS_OF_A_LEARNER
        seen.repeats |= seen.calls[id(module)] >= (2 if seen.last_fetch else enough)
        seen.switched_to_eval |= bool(trains_in_training_mode) and not module.training
        seen.calls_since_fetch, seen.last_fetch = seen.calls_since_fetch + 1, None
        seen.with_gradients = id(module) if torch.is_grad_enabled() else None
        first = first_input(args, kwargs)
        shape = () if first is None else tuple(first.shape)
        last = seen.last_shape
        seen.inputs_grow = len(shape) == 2 == len(last) and shape == (last[0], last[1] + 1)
        seen.last_shape = shape

    def _forward_done(self, module: nn.Module, output: object) -> None:
        if (seen := self._evaluation) is not None:
            seen.seconds = self._clock.host_time() - seen.start.host

    def _fetch(self) -> None:
        self._fetched_in = self._run.steps
        if (seen := self._evaluation) is not None:
            seen.last_fetch, seen.calls_since_fetch, seen.holds_training_batch = self._clock.now(), 0, False

    def _backward(self, call: object) -> None:
        seen = self._evaluation
        if seen is None:
            return
        if seen.with_gradients is not None:  # the cell never switched back, and now trains in eval mode
            self._learners[seen.with_gradients] = False
            self._evaluation, self._run.untimed = None, True
        else:
            self._back_to_training()

    def _back_to_training(self) -> None:
        seen, self._evaluation = self._evaluation, None
        if seen is None or len(self.breaks) >= MAX_BREAKS_PER_STEP:
            return
        if seen.is_a_break:
            self._ended = seen.added_to(self._ended)
            start = seen.start if seen.is_inside_step else Moment(self._step_start(), -math.inf)
            self.breaks.append(Break(start, seen.last_fetch or self._clock.now()))

    def time_in_breaks(self) -> dict[str, float]:
        """How long validation and sampling have taken, and how much of that was waiting for a DataLoader."""
        seen = self._evaluation
        return seen.added_to(self._ended) if seen is not None and seen.is_a_break else self._ended

    def current(self) -> tuple[str, int]:
        """The phase, and how many model calls it has had unless it is training. Call it from the loop."""
        seen = self._evaluation
        if seen is None or not (seen.repeats or seen.switched_to_eval):
            return "training", 0
        calls = max(seen.calls.values())
        repeats_on_one_batch = self._fetched_in >= 0 and seen.calls_since_fetch >= REPEATS_OF_ANY_MODEL
        grows = seen.inputs_grow and seen.calls_since_fetch > 1
        return "sampling" if grows or repeats_on_one_batch or _called_to_generate() else "validation", calls
