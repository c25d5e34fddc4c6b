"""Tells training from the validation and sampling in between, so that they stay out of a step's time.

Not every call without gradients is validation: a teacher, a target network or a GAN's generator is part of
the training step. Such calls count as a break in training only if they repeat, or if a model that is being
trained was switched to `eval()` between two steps.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from amp_nb.core.context import Context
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
    calls: Counter[int] = field(default_factory=Counter)  # by model
    last_fetch: Moment | None = None  # if one came after the last call
    repeats: bool = False
    switched_to_eval: bool = False
    with_gradients: int | None = None  # the id of the last call's model, if it built a graph


class Phases:
    def __init__(self, run: Context, clock: Clock, step_start: Callable[[], Any]) -> None:
        self._run, self._clock, self._step_start = run, clock, step_start
        self.breaks: list[Break] = []  # in the current step. Steps takes them as it ends.
        self._evaluation: _Evaluation | None = None
        self.trained_in = self._fetched_in = -1  # the last step in which each happened
        # The ids of the models that were called with gradients, and whether they train in training mode.
        self._learners: dict[int, bool] = {}
        run.events.model.listen(lambda module, _: self._learners.pop(id(module), None))
        run.events.forward.listen(self._forward)
        run.events.mode.listen(self._mode)

    def _mode(self, module: nn.Module) -> None:
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters()):
            self._learners[id(module)] = module.training or self._learners.get(id(module), False)

    def _forward(self, module: nn.Module, *_: object) -> None:
        if torch.is_grad_enabled() and (module.training or not self._learners.get(id(module))):
            self.trained_in = self._run.steps
            if self._evaluation is not None:
                self._back_to_training(self._evaluation)
        else:
            self._evaluates(module)

    def _evaluates(self, module: nn.Module) -> None:
        run, seen = self._run, self._evaluation
        if seen is None:
            in_step = self.trained_in == run.steps, self._fetched_in == run.steps
            seen = self._evaluation = _Evaluation(self._clock.now(), *in_step)
            # Only now, so that a loop that does nothing but train pays for neither.
            run.events.fetch.listen(self._fetch)
            run.events.backward.listen(self._backward)
        trains_in_training_mode = self._learners.get(id(module))
        seen.calls[id(module)] += 1
        enough = REPEATS_OF_ANY_MODEL if trains_in_training_mode is None else REPEATS_OF_A_LEARNER
        seen.repeats |= seen.calls[id(module)] >= (2 if seen.last_fetch else enough)
        seen.switched_to_eval |= bool(trains_in_training_mode) and not module.training
        seen.last_fetch, seen.with_gradients = None, id(module) if torch.is_grad_enabled() else None

    def _fetch(self) -> None:
        self._fetched_in = self._run.steps
        if (seen := self._evaluation) is not None:
            seen.last_fetch, seen.holds_training_batch = self._clock.now(), False

    def _backward(self, call: object) -> None:
        seen = self._evaluation
        if seen is not None and seen.with_gradients is not None:  # the cell now trains in eval mode
            self._learners[seen.with_gradients] = False
            self._evaluation = None
            self._run.events.disturbed()
        elif seen is not None:
            self._back_to_training(seen)

    def _back_to_training(self, seen: _Evaluation) -> None:
        self._evaluation, is_inside_step = None, seen.after_a_training_call or seen.holds_training_batch
        is_a_break = seen.repeats or (seen.switched_to_eval and not is_inside_step)
        if is_a_break and len(self.breaks) < MAX_BREAKS_PER_STEP:
            start = seen.start if is_inside_step else Moment(self._step_start(), -math.inf)
            self.breaks.append(Break(start, seen.last_fetch or self._clock.now()))

    def evaluation_calls(self) -> int:
        """How many the current break has had; 0 while the loop trains."""
        seen = self._evaluation
        return max(seen.calls.values()) if seen and (seen.repeats or seen.switched_to_eval) else 0
