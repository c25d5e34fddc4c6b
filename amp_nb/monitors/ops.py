"""Decides when ops are watched. Watching makes a step several times slower, so it is kept to two short stretches.

1. A sample runs from a model's call until a model is called again: the loop's first forward and backward pass.
   In a cell that calls no model, it runs from the start of the cell, or from one backward pass to the next.
2. In the third step only the cell's own lines are watched, for those that wait for the device. An earlier step
   would not do, as a line that logs every hundredth step also runs as the first one ends.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from threading import get_ident
from typing import Any

import torch
from torch import nn

from amp_nb.compat.autograd import BackwardCall, in_backward
from amp_nb.compat.compiler import MODES_RECOMPILE, is_compiled
from amp_nb.compat.features import Feature
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Event, Kwargs, Phase, StepKind
from amp_nb.core.module_calls import INSIDE, PAUSED, THREAD
from amp_nb.core.saved_tensor_hooks import SavedTensorHooks
from amp_nb.monitors.device_waits import MAY_WAIT, Wait, wait_in
from amp_nb.monitors.memory.saved import bytes_saved_for
from amp_nb.monitors.op_log import kind_of
from amp_nb.monitors.op_sample import MAX_OPS_WITHOUT_A_MODEL, OpSample, Sampled
from amp_nb.monitors.op_watch import OpWatch

MAX_SAMPLES = 6  # a cure or an error that the cell catches asks for another
MAX_WAITS = 20


def _has_compiled_parts(model: nn.Module) -> bool:
    return any(map(is_compiled, model.modules()))


class Ops(Part):
    needs = (Feature.OP_VIEW,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._watch = OpWatch(self._observe, run.cell.filename)
        self._shown = run.shared(Sampled)
        self._sample: OpSample | None = OpSample(run)  # the one that is being taken
        self._samples_left = MAX_SAMPLES
        self._is_due, self._may_recall = True, True  # for the next sample
        self._has_trained = False
        self._waits: Counter[Wait] = Counter()  # of the third step
        self._ops_left_for_waits = 0
        self._is_aside = False  # in an optimizer, a loader, amp_nb's own preparations or a recalled piece
        events = run.events
        self._listeners: list[tuple[Event[...], Callable[..., None], Phase]] = [
            *(
                (each, self._step_aside, Phase.SAVE)
                for each in (events.backward, events.update, events.fetch)
            ),
            *((each, self._come_back, Phase.WATCH) for each in (events.update_done, events.fetch_done)),
            (events.forward, self._forward, Phase.SAVE),
            (events.forward_done, self._forward_done, Phase.SAVE),
            (events.backward, self._backward, Phase.WATCH),
            (events.backward_done, self._backward_done, Phase.SAVE),
            (events.step, self._step, Phase.SAMPLE),
        ]
        self._is_listening = False
        self._sample_again()
        events.cured.listen(self._sample_again)
        events.repeat.listen(lambda *_: self._finish_sample())

    def install(self, stack: ExitStack) -> None:
        if self._is_listening:
            self._watch.install(stack)
            self._follow()

    def _sample_again(self) -> None:
        self._is_due = self._is_listening = True
        for event, listener, phase in self._listeners:
            event.listen(listener, phase)

    def _follow(self) -> None:
        """Watch if, and only if, ops are wanted now."""
        if self._sample is not None and self._sample.ops_left <= 0:
            self._finish_sample()
        has_work = self._sample is not None or self._ops_left_for_waits > 0
        self._watch.want(has_work and not self._is_aside and THREAD.where != PAUSED)
        if not has_work:
            self._watch.leave_later()

    def _is_between_calls(self) -> bool:
        """A call is watched or not as a whole, whatever it does inside."""
        return THREAD.where != INSIDE and get_ident() == self.run.thread

    def _step_aside(self, *_: object) -> None:
        if self._is_between_calls():
            self._set_aside(True)

    def _come_back(self, *_: object) -> None:
        if self._is_between_calls():
            self._set_aside(False)

    def _set_aside(self, is_aside: bool) -> None:
        self._is_aside = is_aside
        self._follow()

    def _observe(self, op: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        run, sample = self.run, self._sample
        if sample is not None or not run.models.by_id:  # the few ops between calls cost little
            run.events.disturbed()
        if not self._watch.wanted or run.own_work or THREAD.where == PAUSED:
            return
        try:
            kind = kind_of(op)
            if sample is not None:
                sample.add(kind, args, kwargs, result)
            if kind.name in MAY_WAIT and (wait := wait_in(kind.name, args, kwargs, result, run.plan.device)):
                (sample.piece.waits if sample and sample.piece else self._waits)[wait] += 1
        except Exception:  # the op itself succeeded, and looking at it must not fail the cell
            if sample is not None:
                sample.is_incomplete = True
        self._ops_left_for_waits -= sample is None or sample.piece is None
        if self._watch.has_caused_compiling():
            self._samples_left = self._ops_left_for_waits = 0
        if sample is not None and (sample.ops_left <= 0 or not self._samples_left):
            self._finish_sample()
            self._ops_left_for_waits = 0
        if self._sample is None and self._ops_left_for_waits <= 0:
            self._watch.leave_later()

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        run, sample = self.run, self._sample
        if get_ident() != run.thread:
            return
        if sample is not None and id(module) in sample.models and (sample.trains or not self._has_trained):
            self._finish_sample()
        self._set_aside(True)
        if self._wants_this_call():
            self._is_due = False
            if not (MODES_RECOMPILE and run.models.recalled(module, _has_compiled_parts)):
                run.around_outermost.add(self._call, innermost=True)

    def _wants_this_call(self) -> bool:
        """A training pass takes the place of an evaluation, and never the other way round."""
        if self._sample is not None and self._sample.models:
            return True
        if torch.is_grad_enabled():
            return self._is_due or not self._shown.sample.builds_graph
        return self._is_due and not self._has_trained

    def _call(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        """It lies inside the other wrappers, so that the fp32 check's passes go unwatched."""
        run = self.run
        if run.own_work or in_backward() or get_ident() != run.thread or not self._samples_left:
            return proceed(module, args, kwargs)
        if self._sample is None or not self._sample.models:
            self._finish_sample()
            self._sample = OpSample(run, self._may_recall)
        self._sample.begin_call(module, args, kwargs)
        self._set_aside(self._sample.piece is None)
        try:
            return proceed(module, args, kwargs)
        except BaseException as error:
            self._finish_sample(error)
            raise
        finally:
            self._set_aside(True)

    def _forward_done(self, module: nn.Module, output: Any) -> None:
        if self._is_between_calls():
            self.run.around_outermost.discard(self._call)
            if self._sample is not None:
                self._sample.end_piece(output)
            self._come_back()

    def _backward(self, call: BackwardCall) -> None:
        run, sample = self.run, self._sample
        if sample is None or not self._is_between_calls():
            return
        sample.begin_backward(call)
        if sample.piece is not None:
            # Reading the graph would run the hooks that unpack or recompute its tensors.
            if not run.shared(SavedTensorHooks).entered:
                with run.working():
                    sample.piece.saved_bytes = bytes_saved_for(call)
            self._come_back()

    def _backward_done(self, call: BackwardCall) -> None:
        if not self._is_between_calls():
            return
        sample, is_first = self._sample, not (self._has_trained or call.create_graph)
        self._has_trained |= is_first
        if sample is None:
            self._is_due |= is_first  # the sample ended too soon, as the pass calls its model twice
        elif sample.models or call.create_graph:
            sample.end_piece()
        else:  # with no model, the first pass has the cell's set-up in it
            self._finish_sample()
            self._sample = OpSample(self.run) if is_first else None
        self._come_back()

    def _finish_sample(self, error: BaseException | None = None) -> None:
        sample, self._sample = self._sample, None
        if sample is None:
            return
        sample.finish(error)
        if sample.models:
            self._samples_left = max(self._samples_left - 1, 0)
            self._may_recall = not sample.has_gaps
            self._is_due |= error is not None or sample.has_gaps
        if sample.models or (sample.fields and not self._shown.sample.models):
            self._shown.sample = sample
            self.run.details["ops_incomplete"] = sample.is_incomplete

    def _step(self, kind: StepKind, count: int) -> None:
        was_seeking, self._ops_left_for_waits = self._ops_left_for_waits > 0, 0
        if count == 1:
            self.run.details.pop("sampled_step", None)
        elif count == 2 and self._samples_left:
            self._waits, self._ops_left_for_waits = Counter(), MAX_OPS_WITHOUT_A_MODEL
        elif count == 3 and was_seeking:
            waits = list((self._shown.sample.waits_in_models() + self._waits).items())[:MAX_WAITS]
            self.run.details["sampled_step"] = {"waits": [{**x._asdict(), "times": n} for x, n in waits]}
        self._follow()
        if kind == "update" and count >= 3 and not (self._sample or self._is_due or self._watch.is_on):
            self._is_listening = False
            for event, listener, _ in self._listeners:
                event.discard(listener)

    def conclude(self, error: BaseException | None) -> None:
        self._finish_sample(error)

    def frame(self) -> dict[str, Any]:
        return self._shown.sample.fields
