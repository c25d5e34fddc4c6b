"""Optimizer steps: they run without autocast, their closures with it, and an overflowed one does nothing."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from amp_nb.compat.compiler import count_dispatch_modes, is_tracing, never_compiled
from amp_nb.compat.function_modes import CellMode
from amp_nb.compat.stack import frames
from amp_nb.core.bystanders import are_the_cells, on_older_thread
from amp_nb.core.context import Context, Part
from amp_nb.core.scaler import Scaler
from amp_nb.state.optimizer_state import weights_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
MAX_CLOSURE_RETRIES = 24


@dataclass(slots=True)
class _Step:
    """A call of `step` that is under way. A wrapped or subclassed optimizer makes several, nested."""

    optimizer: Optimizer
    frame: FrameType
    suspended_autocast: str | None  # its device
    suspended_mode: CellMode | None
    skipped: bool = False
    emptied: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)

    def suspend(self) -> None:
        if self.suspended_mode is not None:
            self.suspended_mode.suspend()
        if self.suspended_autocast:
            torch.set_autocast_enabled(self.suspended_autocast, False)

    def resume(self) -> None:
        """For a closure, and as the step ends."""
        self.refill()
        if self.suspended_mode is not None:
            self.suspended_mode.resume()
        if self.suspended_autocast:
            torch.set_autocast_enabled(self.suspended_autocast, True)

    def skip(self) -> None:
        # A hook cannot cancel a step, but an optimizer with no parameters does nothing.
        self.skipped = True
        for group in self.optimizer.param_groups:
            self.emptied.append((group, dict(group)))
            group["params"] = []

    def refill(self) -> None:
        while self.emptied:
            group, contents = self.emptied.pop()
            group.clear()
            group.update(contents)


class Optimizers(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._scaler = run.shared(Scaler)
        self._device = run.plan.device if run.plan.autocast else None
        self._steps: list[_Step] = []

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._unwind, lambda step: True)
        stack.callback(register_optimizer_step_pre_hook(self._before).remove)
        stack.callback(register_optimizer_step_post_hook(self._after).remove)

    @property
    def is_stepping(self) -> bool:
        return bool(self._steps)

    def end_failed_steps(self) -> None:
        """torch calls no hook after a step that raised."""
        if self._steps:
            running = {frame for innermost in sys._current_frames().values() for frame in frames(innermost)}
            self._unwind(lambda step: step.frame not in running)

    def _unwind(self, is_over: Callable[[_Step], bool]) -> None:
        while self._steps and is_over(self._steps[-1]):
            self._steps.pop().resume()

    @never_compiled
    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        run = self.run
        if run.own_work or (count_dispatch_modes() and is_tracing()):
            return None
        if on_older_thread(run) and not are_the_cells(run, weights_of(optimizer)):
            return None
        self.end_failed_steps()
        device = self._device if self._device and torch.is_autocast_enabled(self._device) else None
        mode = run.cell_mode if run.cell_mode is not None and run.cell_mode.suspend() else None
        self._steps.append(step := _Step(optimizer, sys._getframe(1), device, mode))
        step.suspend()
        if kwargs and callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._in_autocast(step, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._in_autocast(step, args[1]), *args[2:]), kwargs
        self._judge(step)
        return None

    @never_compiled
    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run, steps = self.run, self._steps
        if run.own_work or not steps:
            return
        if steps[-1].optimizer is not optimizer:  # an inner step raised, and the outer one went on
            if not any(step.optimizer is optimizer for step in steps):
                return
            self._unwind(lambda step: step.optimizer is not optimizer)
        step = steps.pop()
        step.resume()
        if steps:
            steps[-1].skipped |= step.skipped
            return
        run.events.update_done(optimizer, step.skipped)

    def _judge(self, step: _Step) -> None:
        events, is_outermost = self.run.events, step is self._steps[0]
        if is_outermost:
            events.update(step.optimizer)
        if self._scaler.must_skip(step.optimizer):
            step.skip()
        elif is_outermost:
            events.weights_changing(step.optimizer)

    def _in_autocast(self, step: _Step, closure: Callable[..., Any]) -> Callable[..., Any]:
        # L-BFGS reads the gradients of every evaluation and cannot skip one, so it evaluates again.
        retries = MAX_CLOSURE_RETRIES if isinstance(step.optimizer, torch.optim.LBFGS) else 0

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            try:
                step.resume()
                loss = closure(*args, **kwargs)
                for _ in range(retries):
                    if not self._scaler.worth_repeating(step.optimizer):
                        break
                    loss = closure(*args, **kwargs)
            finally:
                step.suspend()
            if self._steps:
                self._judge(step)
            return loss

        return evaluate
