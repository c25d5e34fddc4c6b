"""The ops and the memory of one forward and backward pass.

A sample is made of pieces: each call of a model, each backward pass, and the cell's own code between them. A piece
that an earlier cell has watched is recalled instead. The cell's own code is always watched, as it may be new.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from amp_nb.compat.autograd import BackwardCall
from amp_nb.compat.out_of_memory import out_of_memory_behind
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs
from amp_nb.monitors.calls import batch_shape, kind_of_call, recallable
from amp_nb.monitors.device_waits import Wait
from amp_nb.monitors.memory.trace import Pass, Trace
from amp_nb.monitors.op_log import OpKind, OpLog, report_fields
from amp_nb.state.containers import leading_tensors
from amp_nb.state.learnt import Learnt

# At about 15 µs each. A language model of 36 layers with LoRA needs half as many.
MAX_OPS_WITHOUT_A_MODEL, MAX_OPS_IN_EVALUATION, MAX_OPS_IN_TRAINING = 3000, 12_000, 40_000


class OpSample:
    def __init__(self, run: Context, recalls: bool = True) -> None:
        self._run, self._recalls = run, recalls
        self.models: list[int] = []  # the ids of those that were called
        self.builds_graph = self.trains = self.is_incomplete = False
        self.has_gaps = False  # in its trace of memory, which no earlier pass fills exactly
        self.ops_left = MAX_OPS_WITHOUT_A_MODEL
        self.piece: OpLog | None = None  # of the call or the backward pass that is being watched
        self.memory: Pass | None = None
        self.fields: dict[str, Any] = {}
        self._limit = self.ops_left
        self._between = OpLog(run.cell.filename)
        self._between.computed = run.observed
        self._pieces: list[OpLog] = []
        self._history: list[Hashable] = []  # the key of each piece
        self._watched: list[tuple[Learnt, Hashable, OpLog]] = []
        self._learnt: Learnt = {}  # of the first model, which also keeps the backward passes and the memory
        self._trace: Trace | None = None

    def add(self, kind: OpKind, args: Args, kwargs: Kwargs, result: Any) -> None:
        self.ops_left -= 1
        (self.piece or self._between).add(kind, args, kwargs, result)
        if self._trace is not None:
            self._trace.add(kind, args, result)

    def begin_call(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None:
        run = self._run
        shapes = tuple(each.shape for each in leading_tensors((args, kwargs)) if not each.is_nested)
        # Where no shape shows, nothing says that this call is as large as an earlier one.
        learnt = recallable(run, model) if shapes else {}
        if not self.models:
            self._learnt = learnt
            if run.plan.device != "xla":  # its tensors have no memory until the compiler gives them some
                self._trace = Trace(run.plan.device, batch_shape(args, kwargs))
        self.models.append(id(model))
        self.builds_graph |= torch.is_grad_enabled()
        limit = MAX_OPS_IN_TRAINING if self.builds_graph else MAX_OPS_IN_EVALUATION
        self.ops_left, self._limit = self.ops_left + limit - self._limit, limit
        self._begin(learnt, ("ops", id(model), kind_of_call(run, args, kwargs), shapes))

    def begin_backward(self, call: BackwardCall) -> None:
        """It is the same as an earlier one if the calls were, and if the same ops made the loss."""
        self.trains |= not call.create_graph
        loss = frozenset((each.kind, each.inputs, each.output) for each in self._between.entries)
        self._begin(self._learnt, (tuple(self._history), loss, call.create_graph, call.accumulate_grad))

    def _begin(self, learnt: Learnt, key: Hashable) -> None:
        self._history.append(key)
        if self._recalls and key in learnt:
            self._pieces.append(learnt[key])
            self._run.observed |= learnt[key].computed
            self.ops_left -= learnt[key].calls
        else:
            self.piece = OpLog()
            self._pieces.append(self.piece)
            self._watched.append((learnt, key, self.piece))

    def end_piece(self, output: Any = None) -> None:
        if self.piece is not None:
            self._run.observed |= self.piece.computed
        if self._trace is not None:
            self._trace.end_piece(output)
        self.piece = None

    def finish(self, error: BaseException | None) -> None:
        """Draw the conclusions, and keep for later cells what was watched without an error."""
        self.is_incomplete |= self.ops_left <= 0
        is_sound = error is None and (self.piece is None or self.ops_left <= 0)
        if self.piece is not None:
            self.end_piece()
        self.fields = report_fields([*self._pieces, self._between], self._run.plan.autocast)
        for learnt, key, log in self._watched:
            if is_sound and log.calls:
                learnt[key] = log
        if self._trace is not None and self._history:
            self._settle_memory(self._trace, out_of_memory_behind(error) is not None, is_sound)
        self._trace, self._learnt, self._watched = None, {}, []

    def _settle_memory(self, trace: Trace, ran_out: bool, is_sound: bool) -> None:
        """A trace misses the pieces that were recalled, so then the pass that was traced with them stands in."""
        key = "memory", self._history[0]
        if len(self._watched) < len(self._pieces):
            history, self.memory = self._learnt.get(key, ([], None))
            self.has_gaps = history != self._history
            return
        trains = self.trains or (ran_out and self.builds_graph)
        self.memory = trace.finish(self._run.models.with_weights(), trains, ran_out)
        if is_sound:
            self._learnt[key] = self._history, self.memory

    def waits_in_models(self) -> Counter[Wait]:
        return sum((each.waits for each in self._pieces), Counter())


class Sampled:
    """The sample that the report shows."""

    def __init__(self, run: Context) -> None:
        self.sample = OpSample(run)
