"""Traces the step after a fault, for ops that no replay covers. The weights must still be sound."""

import threading
from collections.abc import Callable

import torch

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.modes import can_switch_modes
from amp_nb.core.context import Context
from amp_nb.core.events import Event, StepKind
from amp_nb.diagnose.trace import Origin, Trace


class NextStep:
    """Runs from the end of one step to the end of the next backward pass, then calls `found` at most once."""

    def __init__(self, run: Context, found: Callable[[Origin], None], any_overflow: bool = False) -> None:
        """With `any_overflow`, one counts even if the loss and the gradients come out finite."""
        self._run, self._found, self._any_overflow = run, found, any_overflow
        self._trace = Trace(skips=lambda: run.own_work or self.is_over)
        self._thread = threading.get_ident()
        self._started = self.is_over = False
        self._in_forward: Origin | None = None
        events = run.events
        self._listeners: list[tuple[Event[...], Callable[..., None]]] = [
            (events.step, self._step),
            (events.forward, self._forward),
            (events.fetch, self.pause),
            (events.update, self.pause),
            (events.fetch_done, self._resume),
            (events.backward, self._backward),
            (events.backward_done, self._backward_done),
        ]
        for event, listener in self._listeners:
            event.listen(listener)

    def _may_switch(self) -> bool:
        # Inference mode, too, puts back what it found as it ends.
        return can_switch_modes(self._thread) and not torch.is_inference_mode_enabled()

    def pause(self, *_: object) -> None:
        if self._may_switch():
            self._trace.stop()

    def _resume(self) -> None:
        if self.is_over:
            self._end()
        elif self._started and self._may_switch():
            self._run.untimed = True
            self._trace.start()

    def _step(self, kind: StepKind, count: int) -> None:
        # The first backward pass counts as a step before its optimizer has had a turn.
        self._started = self._started or kind != "forward"
        self._resume()

    def _forward(self, module: torch.nn.Module, *_: object) -> None:
        self.is_over |= not module.training and not torch.is_grad_enabled()  # training has ended
        self._resume()

    def _backward(self, call: BackwardCall) -> None:
        if self._started:
            origin = self._trace.origin_of(list(call.outputs))
            # Dividing by an overflowed sum gives a finite zero, which only a later log makes infinite.
            self._in_forward = (
                origin if origin is None or origin.overflowed else self._trace.first_overflow or origin
            )

    def _backward_done(self, call: BackwardCall) -> None:
        if self._trace.saw_forward and not self.is_over:
            self._end()
            hidden = self._trace.first_overflow if self._any_overflow else None
            if origin := hidden or self._in_forward or self._trace.first_in_backward:
                self._found(origin)

    def _end(self) -> None:
        self.is_over = True
        if self._may_switch():
            self._trace.stop()
            for event, listener in self._listeners:
                event.discard(listener)
