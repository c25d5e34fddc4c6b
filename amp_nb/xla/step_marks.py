"""Closes the lazy graph once per iteration, where a hand-written loop would call `torch_xla.sync()`.

An iteration ends with an optimizer step, with a backward pass that only accumulates, or with a model call
that only evaluates. Closing at once lets a later `.item()` read a finished value. A second sync() in the
same iteration would split the graph and move the random seed, so none is added where the cell calls its own.
"""

import re
from collections import Counter
from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer

from amp_nb.backends.xla import torch_xla_api
from amp_nb.compat.autograd import BackwardCall, in_backward, under_torch_func
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Event, Kwargs, Phase
from amp_nb.state.cells import covered_source
from amp_nb.state.containers import tensors_in

Boundary = Literal["evaluation", "backward", "update"]  # what ends an iteration
BOUNDARIES: tuple[Boundary, ...] = ("evaluation", "backward", "update")
CALLS_BEFORE_EVALUATION = 8  # of a model in training mode, with gradients on and no backward pass
HABIT = 2  # what the cell does in this many iterations in a row, it is expected to do in the next
_OWN_MARKS = re.compile(
    r"^[ \t]+[^#\n]*(?:xla\.(?:sync|step)|mark_step)\(|^[^#\n]*(?:MpDeviceLoader\(|xla\.compile|barrier=True)",
    re.MULTILINE,
)


def _marks_itself(run: Context) -> bool:
    """Whether the source seems to call sync() itself. It is a guess, until the first iterations show."""
    source = covered_source(run.cell)
    loaders = [name for name, v in list(run.cell.variables().items()) if type(v).__name__ == "MpDeviceLoader"]
    return bool(_OWN_MARKS.search(source) or set(loaders) & set(re.findall(r"\w+", source)))


class StepMarks(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        # An iteration ends, with its graph still open. It gets the model's output, BackwardCall or optimizer.
        self.boundary = Event[[Boundary, object]]()
        self.closing = Event[[]]()
        self._cell_marks = dict.fromkeys(BOUNDARIES, HABIT if _marks_itself(run) else 0)  # times in a row
        self._due: Boundary | None = None  # the kind of the boundary that nothing has followed yet
        self._closed = False
        self._marks_then = 0
        self._plain_updates = HABIT  # updates in a row that had a single backward pass
        self._passes = 0
        self._updated_in_backward: Optimizer | None = None
        self._calls: Counter[int] = Counter()  # by model, with gradients on, since the last backward pass
        self._modes: dict[int, bool] = {}
        self._is_chained = False  # one of those calls took another's output, as in an unrolled RNN
        self._learning: set[tuple[int, bool]] = set()  # models and modes that a backward pass has followed
        self._evaluating: set[int] = set()
        events = run.events
        # First in line, so that a step's time includes the launch of its graph.
        events.forward.listen(self._forward, Phase.DEVICE)
        events.forward_done.listen(self._forward_done, Phase.DEVICE)
        events.backward.listen(self._backward, Phase.DEVICE)
        events.backward_done.listen(self._backward_done, Phase.DEVICE)
        events.update.listen(self._update, Phase.DEVICE)
        events.update_done.listen(self._update_done, Phase.DEVICE)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if under_torch_func():
            return
        self._next_iteration()
        key = id(module)
        if not torch.is_grad_enabled() or key in self._evaluating:
            return
        self._is_chained |= any(tensor.grad_fn is not None for tensor in tensors_in((args, kwargs)))
        limit = CALLS_BEFORE_EVALUATION if module.training else 1
        may_learn = (key, module.training) in self._learning or (self._is_chained and module.training)
        if self._calls[key] >= limit and not may_learn:  # an evaluation loop without no_grad
            self._evaluating.update(self._calls)
            self._calls.clear()
            if torch_xla_api.marks() == self._marks_then:
                self._close()
            return
        self._calls[key] += 1
        self._modes[key] = module.training
        self._marks_then = torch_xla_api.marks()

    def _forward_done(self, module: nn.Module, output: object) -> None:
        if under_torch_func():
            return
        if torch.is_grad_enabled():
            if id(module) in self._evaluating:
                self._reach("evaluation", output)
        elif not self._calls:  # otherwise it is part of a training step, as a teacher is
            self._reach("evaluation", output)
        else:
            self._calls[id(module)] += 1
            if self._calls[id(module)] > CALLS_BEFORE_EVALUATION:
                self._calls.clear()
                self._reach("evaluation", output)

    def _backward(self, call: BackwardCall) -> None:
        self._next_iteration()
        self._learning.update(self._modes.items())
        if len(self._learning) > 1000:  # a loop that builds a new module in each step
            self._learning = set(self._modes.items())
        for seen in (self._calls, self._modes, self._evaluating):
            seen.clear()
        self._is_chained = False

    def _backward_done(self, call: BackwardCall) -> None:
        optimizer, self._updated_in_backward = self._updated_in_backward, None
        if call.create_graph or call.retain_graph:
            if optimizer is None:
                return  # another pass over this graph is coming
        else:
            self._passes += 1
        self._reach("backward", call, at_once=optimizer is None and self._plain_updates < HABIT)
        if optimizer is not None:
            self._update(optimizer)
            self._update_done(optimizer, False)

    def _update(self, optimizer: Optimizer) -> None:
        if in_backward():
            return
        if self._due == "backward":
            self._due = None
        if self._passes:
            self._plain_updates = self._plain_updates + 1 if self._passes == 1 else 0
        self._passes = 0

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        if in_backward():
            self._updated_in_backward = optimizer
        else:
            self._calls.clear()
            self._reach("update", optimizer)

    def _reach(self, kind: Boundary, value: object, at_once: bool = True) -> None:
        self.boundary(kind, value)
        self._due, self._closed = kind, at_once and self._cell_marks[kind] < HABIT
        if self._closed:
            self._close()
        self._marks_then = torch_xla_api.marks()

    def _next_iteration(self) -> None:
        kind, self._due = self._due, None
        if kind is None:
            return
        if kind == "backward":
            self._plain_updates = 0
        if torch_xla_api.marks() != self._marks_then:
            self._cell_marks[kind] += 1
            return
        self._cell_marks[kind] = 0
        if not self._closed:
            self._close()

    def _close(self) -> None:
        if torch_xla_api.may_close_graph():
            self.closing()
            torch_xla_api.close_graph()

    def finish(self) -> None:
        """Close the last iteration, if that was left to a mark that never came."""
        if self._due is not None and not self._closed and torch_xla_api.marks() == self._marks_then:
            self._closed = True
            self._close()
            self._marks_then = torch_xla_api.marks()
