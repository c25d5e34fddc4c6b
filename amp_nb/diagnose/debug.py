"""%%amp debug: watches the size of every 16-bit value, and measures each layer on replays of a few batches."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import BackwardCall, in_backward, under_torch_func
from amp_nb.compat.compiler import is_compiled
from amp_nb.compat.features import Feature
from amp_nb.compat.interrupts import CleanUpStack
from amp_nb.compat.modes import can_switch_modes
from amp_nb.compat.modules import has_lazy_weights
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.naming import Names
from amp_nb.diagnose import ranges
from amp_nb.diagnose.debug_report import Drifted, Measurements, conclude
from amp_nb.diagnose.distance import are_finite, sample
from amp_nb.diagnose.drift import TOLERANCE, Drift
from amp_nb.diagnose.headroom import PeakWatcher
from amp_nb.diagnose.replay import Call, Replay, unseen, why_not
from amp_nb.diagnose.trace import kind_of
from amp_nb.precision.fp32_options import fp32_options
from amp_nb.state.containers import HALVES, floats_in

MAX_MODELS = 16
MAX_FAULTS = 2  # batches that are replayed because they overflowed


@dataclass
class _AwaitingGradients:
    """A replayed call, until the real backward pass has given the gradients of its outputs."""

    call: Call
    seeds: dict[int, Tensor] = field(default_factory=dict)  # by the output's position

    def keep_seed(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.seeds[index] = gradient.detach().clone()


def _is_sampled(call_number: int) -> bool:
    return str(call_number).rstrip("0") == "1"  # 1, 10, 100 and so on


class Debug(Part):
    needs = (Feature.DIAGNOSIS,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        # A run that casts nothing gets a preview of bf16.
        self._measured = Measurements(run.dtype if run.dtype in HALVES else torch.bfloat16)
        self._models: dict[int, tuple[weakref.ref[nn.Module], Counter[bool]]] = {}  # calls, by grad mode
        self._models_seen = self._faults = self._cures_seen = 0
        self._watcher: PeakWatcher | None = None
        self._replayed: Call | None = None
        self._awaiting: list[_AwaitingGradients] = []
        run.around_outermost.add(self._model_call, innermost=True)
        run.around_every_module.add(self._module_call)
        run.events.forward_done.listen(self._forward_done)
        run.events.backward_done.listen(self._backward_done)

    def _module_call(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if self._watcher is None:
            return proceed(module, args, kwargs)
        return self._watcher.around(module, args, kwargs, proceed)

    def _model_call(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        number = self._count(module)
        if number is None:
            return proceed(module, args, kwargs)
        call = Call(module, args, kwargs)
        can_watch = self._can_watch(module)
        # Replayed beforehand, because the call may change its inputs, such as a key-value cache.
        is_due, is_lazy = _is_sampled(number), has_lazy_weights(module)
        if is_due and not is_lazy:
            self._guarded(self._measure, call, not can_watch)
        watcher = PeakWatcher(self.run)
        with CleanUpStack() as stack:
            if can_watch:
                stack.callback(setattr, self, "_watcher", None)
                self._watcher = watcher
                stack.enter_context(watcher)
            output = proceed(module, args, kwargs)
        if is_due and is_lazy:
            self._guarded(self._measure, call, not can_watch)
        self._guarded(self._look_at_result, call, watcher if can_watch else None, output)
        self._replayed = call if is_due and torch.is_grad_enabled() else None
        return output

    def _forward_done(self, module: nn.Module, output: object) -> None:
        """By now the output is back in fp32, where its gradient cannot underflow."""
        call, self._replayed = self._replayed, None
        if call is not None and call.module is module:
            self._guarded(self._await_gradients, call, output)

    def _count(self, module: nn.Module) -> int | None:
        """This call's number among the model's calls in this grad mode. None for a call that is left alone."""
        run = self.run
        model = run.models.by_id.get(id(module))
        if model is None or not model.has_weights or run.own_work or get_ident() != run.thread:
            return None
        if in_backward() or under_torch_func() or run.backend.busy_capturing():
            return None
        if id(module) not in self._models or self._models[id(module)][0]() is not module:
            if self._models_seen == MAX_MODELS:
                return None
            self._models_seen += 1
            self._models[id(module)] = weakref.ref(module), Counter()
        counts = self._models[id(module)][1]
        counts[torch.is_grad_enabled()] += 1
        self._measured.calls += 1
        return counts[torch.is_grad_enabled()]

    def _can_watch(self, module: nn.Module) -> bool:
        """Compiled code and DataParallel's threads hide their ops, and on XLA watching would change the graph."""
        if self.run.plan.device == "xla" or not can_switch_modes(self.run.thread):
            return False
        return not any(is_compiled(each) or isinstance(each, nn.DataParallel) for each in module.modules())

    def _guarded(self, work: Callable[..., None], *args: object) -> None:
        try:
            with unseen(self.run):
                work(*args)
        except Exception as error:  # the objects are the user's, and measuring must not fail the cell
            self.run.findings.note(
                "debug-incomplete",
                f"A batch could not be replayed, because {why_not(error)}. The charts leave it out. "
                "Debug in one process, with a smaller batch and a forward pass that can run twice.",
            )

    def _look_at_result(self, call: Call, watcher: PeakWatcher | None, output: object) -> None:
        run, measured = self.run, self._measured
        if len(run.cures) != self._cures_seen:  # some of the values seen so far are now in fp32
            self._cures_seen = len(run.cures)
            measured.forget_peaks()
        if watcher is not None:
            measured.watched_calls += 1
            measured.add_peaks(run, call.module, watcher.peaks())
        has_overflowed = watcher is not None and watcher.overflowed
        if self._faults < MAX_FAULTS and (has_overflowed or not are_finite(sample(output))):
            self._faults += 1
            self._measure(call, with_peaks=True)

    def _measure(self, call: Call, with_peaks: bool) -> None:
        run, measured = self.run, self._measured
        replay, names = Replay(run, call), Names(run, call.module)
        layers = measured.layers_of(run, call.module)
        ranges.measure_activations(replay, {key: layer.activations for key, layer in layers.items()})
        if with_peaks:  # in bf16, whose range shows how far beyond fp16's limit a value goes
            watcher = PeakWatcher(run, is_replay=True)
            replay.forward(torch.bfloat16, around=watcher.around, watcher=watcher)
            measured.add_peaks(run, call.module, watcher.peaks())
        measured.batches += 1
        self._measure_drift(replay, names)

    def _measure_drift(self, replay: Replay, names: Names) -> None:
        measured = self._measured
        drift, layers = Drift(replay, measured.dtype), measured.layers_of(self.run, replay.call.module)
        errors = [(layers[key], error) for key, error in drift.added.items() if key in layers]
        for layer, error in errors:
            layer.added = max(error, layer.added or 0.0)
        label = names.label(replay.model)
        if label in measured.drifts and drift.error <= measured.drifts[label].error:
            return
        culprit = max(errors, key=lambda each: each[1])[0] if errors else None
        measured.drifts[label] = worst = Drifted(label, drift.error, culprit)
        if drift.error > TOLERANCE[measured.dtype]:
            cure, worst.error_after = drift.smallest_cure()
            worst.cure = fp32_options(names, cure)

    def _await_gradients(self, call: Call, output: object) -> None:
        awaiting = _AwaitingGradients(call)
        for index, each in enumerate(floats_in(output)):
            if each.grad_fn is not None:
                # Weakly, since the graph may outlive the step, and must not keep the batch.
                each.register_hook(partial(_if_alive, weakref.WeakMethod(awaiting.keep_seed), index))
        self._awaiting = [*self._awaiting[-MAX_MODELS:], awaiting]

    def _backward_done(self, _: BackwardCall) -> None:
        ready = [each for each in self._awaiting if each.seeds]
        self._awaiting = [each for each in self._awaiting if not each.seeds]
        for each in ready:
            self._guarded(self._measure_gradients, each)

    def _measure_gradients(self, awaiting: _AwaitingGradients) -> None:
        if not any(map(kind_of, awaiting.seeds.values())):
            layers = self._measured.layers_of(self.run, awaiting.call.module)
            into = {key: layer.gradients for key, layer in layers.items()}
            ranges.measure_gradients(Replay(self.run, awaiting.call), awaiting.seeds, into)

    def restore(self) -> None:
        self._replayed, self._awaiting = None, []

    def conclude(self, error: BaseException | None) -> None:
        self.run.findings.withdraw("xla-early-read")  # checking every step is itself an early read
        conclude(self.run, self._measured)


def _if_alive(method: Callable[[], Callable[..., None] | None], *args: object) -> None:
    if (function := method()) is not None:
        function(*args)
