"""What happens after a NaN, an overflow or an error in a model: a cure and a repeat, or an explanation.

A call that fails before its result is used is cured and made again. Once a backward pass has overflowed, the step
has been skipped, and a cure holds from the next one. No steady training step waits for the device here.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, in_backward
from amp_nb.compat.features import Feature
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.decoding import key_value_cache_in
from amp_nb.core.events import Args, Kwargs, Phase, StepKind
from amp_nb.core.logits.deferred import DeferredFloat, as_computed
from amp_nb.diagnose import diagnosis
from amp_nb.diagnose.check import apply_remedies, can_replay_now
from amp_nb.diagnose.distance import highest
from amp_nb.diagnose.divergence import Divergence
from amp_nb.diagnose.explanations import Explanations, word
from amp_nb.diagnose.fault import UNKNOWN, Fault
from amp_nb.diagnose.held_calls import HeldCall
from amp_nb.diagnose.repeats import Repeats
from amp_nb.diagnose.replay import Call, Replay, unseen, why_not
from amp_nb.diagnose.tracebacks import release_memory
from amp_nb.precision.scaling.own_scaler import uses_own_scaler
from amp_nb.precision.scaling.unscaled import has_non_finite_gradient
from amp_nb.speed.recompute import Recompute
from amp_nb.state.containers import floats_in, is_readable
from amp_nb.state.reachable import CannotRepeat
from amp_nb.state.start import Start

MAX_REPEATS = 3  # one cure may uncover another fault
MAX_CALLS, MAX_PASSES = 4, 8  # remembered for each backward pass, and passes whose verdict has yet to come
WARM_UP = 2  # backward passes that are not timed, and so may wait for the device
EAGER_EXAMINATIONS = 3  # that cure nothing; after them only the 4th, 8th, 16th... failure is examined
SUSPECT_CALLS = 100  # whose outputs are read at once, after an overflow whose cause was not found
# A lower loss scale cures most overflows of a finite loss. These many in a row, or this scale, point elsewhere.
MANY_OVERFLOWS, HOPELESS_SCALE = 4, 2.0**-10
LOW_SCALE = 1.0


@dataclass(slots=True)
class _Pass:
    step: int
    loss: Tensor
    calls: list[HeldCall]
    is_finite: bool = False  # known to be


class Failures(Part):
    needs = (Feature.DIAGNOSIS,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        plan, events = run.plan, run.events
        self._explanations, self._divergence = Explanations(run), run.shared(Divergence)
        self._repeats = run.shared(Repeats)
        self._cures = plan.autocast and plan.request.heal and plan.request.check
        self._is_fp16, self._is_synchronous = run.dtype is torch.float16, not run.backend.asynchronous
        self._calls: deque[HeldCall] = deque(maxlen=MAX_CALLS)  # those that lead to the next backward pass
        self._passes: deque[_Pass] = deque(maxlen=MAX_PASSES)
        self._pass_count = self._finished = self._suspect_calls = self._overflows_in_a_row = 0
        self._seen_at: dict[tuple[int, bool], list[int]] = {}  # see `_is_part_of_a_step`
        self._fault_of_step: tuple[int, Fault] | None = None
        self._fruitless: Counter[str] = Counter()
        events.loss.listen(self._late_loss)
        events.step.listen(self._step)
        if plan.device == "xla" and not run.debug:  # there a read, or a tensor that stays, compiles a graph
            return
        run.around_outermost.add(self._call)
        events.model.listen(lambda module, model: self._fruitless.clear() if model.has_weights else None)
        events.mode.listen(self._new_mode)
        events.backward.listen(self._backward)
        if self._cures and plan.loss_scale == "dynamic":
            events.backward_done.listen(self._calibrated)
        events.overflow.listen(self._overflow, Phase.DIAGNOSE)
        events.update.listen(self._update)
        events.update_done.listen(self._update_done, Phase.DIAGNOSE)

    def _call(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        run, builds_graph = self.run, torch.is_grad_enabled()
        model = run.models.by_id.get(id(module))
        if model is None or not model.has_weights or in_backward() or not can_replay_now(run):
            return proceed(module, args, kwargs)
        call = Call(module, args, kwargs)
        start = (
            self._repeats.before(call) if self._is_worth_saving(call, builds_graph) else "nothing was saved"
        )
        for repeats_left in range(MAX_REPEATS, -1, -1):
            try:
                output = proceed(module, args, kwargs)
            except Exception as error:
                if not (repeats_left and self._mend_error(call, start, error)):
                    raise
                run.events.repeat(module, args, kwargs)
                continue
            self._repeats.after(call, start)
            peak = self._read_output(module, output, builds_graph)
            if peak < math.inf or not (repeats_left and self._mend_output(call, start, peak, builds_graph)):
                break
            output = None  # it holds the first try's activations
            run.events.repeat(module, args, kwargs)
        if builds_graph:
            self._calls.append(HeldCall(call, keeps_all=run.debug))
        return output

    def _is_worth_saving(self, call: Call, builds_graph: bool) -> bool:
        """Saving a key-value cache for every token slows decoding by a tenth, and only fp16 overflows there."""
        plan = self.run.plan
        if plan.device == "xla":
            return False
        if builds_graph:
            return plan.autocast or plan.request.heal
        return plan.autocast and (self._is_fp16 or key_value_cache_in(call.arguments) is None)

    def _read_output(self, module: nn.Module, output: Any, builds_graph: bool) -> float:
        """Its highest value, or zero where reading it is not worth a wait."""
        run = self.run
        if module.training and builds_graph:  # the loss tells the rest
            may_cure = self._is_fp16 and self._cures and (self._is_synchronous or self._pass_count < WARM_UP)
            is_due = may_cure or (run.plan.autocast and not self._pass_count)  # there may never be a loss
        elif self._is_synchronous or run.debug:
            is_due = run.plan.autocast
        else:
            is_due = self._is_fp16 and not self._is_part_of_a_step(module)
        if self._suspect_calls:
            self._suspect_calls, is_due = self._suspect_calls - 1, True
        values = (
            None if not is_due else output if type(output) is Tensor else next(iter(floats_in(output)), None)
        )
        if values is None or type(values) not in (Tensor, DeferredFloat) or not is_readable(values):
            return 0.0
        try:
            run.own_work = True
            return highest(as_computed(values)).item()
        finally:
            run.own_work = False

    def _is_part_of_a_step(self, module: nn.Module) -> bool:
        """Such as a teacher, which was called before the last backward pass too, and a few times at most since."""
        seen = self._seen_at.setdefault((id(module), module.training), [-2, self._pass_count, 0])
        if seen[1] != self._pass_count:
            seen[:] = seen[1], self._pass_count, 0
        seen[2] += 1
        return seen[0] >= self._pass_count - 2 and seen[0] >= 0 and seen[2] <= MAX_PASSES

    def _mend_error(self, call: Call, start: Start | str, error: Exception) -> bool:
        """Returns whether to make the call again."""
        if is_out_of_memory(error):
            return self._make_room(call, start, error)
        if not (self.run.plan.autocast and self.run.plan.request.check and self._is_due("error")):
            return False
        fault, repeats = self._mend(call, start, "error")
        if fault is not None and not repeats:
            self._explanations.hint_at(error, fault)
        return repeats

    def _mend_output(self, call: Call, start: Start | str, peak: float, builds_graph: bool) -> bool:
        fault, repeats = self._mend(call, start, "output") if self._is_due("output") else (None, False)
        if not repeats and not builds_graph:  # no backward pass will judge this call
            self._repeats.undo_spoiled_buffers()
        if fault is None or repeats:
            return repeats
        awaits_loss = call.module.training and builds_graph
        if awaits_loss and (self._fault_of_step is None or self._fault_of_step[0] <= self.run.steps):
            self._fault_of_step = self.run.steps + 1, fault  # the first of its step is the cause
        if not (awaits_loss and self._pass_count):
            self._explanations.record_output(call.module, word(peak), fault)
        return False

    def _mend(self, call: Call, start: Start | str, what: str) -> tuple[Fault | None, bool]:
        """What is wrong with a call that has just failed, and whether it is cured and ready to be made again."""
        run = self.run
        dtype = torch.get_autocast_dtype(run.plan.device)
        call.line = HeldCall(call).line()
        try:
            with unseen(run), self._repeats.rewound(call, start) as rewound:
                replay = Replay(run, call)
                fault = diagnosis.of_forward(replay, dtype, explains=not self._cures)
                if fault is None or not self._cure(call.module, fault, what, run.steps + 1):
                    return fault, False
                if not rewound.keep(replay):
                    self._explanations.forget_cured(run.steps + 2)
                    fault = diagnosis.cured_too_late(fault, rewound.obstacle)
                return fault, rewound.is_kept
        except Exception as error:  # the objects are the user's, and looking at them must not fail the cell
            return None if what == "error" else diagnosis.not_replayed(run, error), False

    def _cure(self, module: nn.Module, fault: Fault, what: str, step: int) -> bool:
        # Values that diverge outgrow fp16 long before fp32, so a cure would help for a step or two.
        if not (self._cures and fault.remedies) or (module.training and self._divergence.evidence()):
            return False
        apply_remedies(self.run, module, fault.remedies, step)
        self._fruitless[what] = 0
        self._explanations.forget_cured(step)
        return True

    def _is_due(self, what: str) -> bool:
        self._fruitless[what] += 1
        number = self._fruitless[what]
        return number <= EAGER_EXAMINATIONS or number.bit_count() == 1

    def _make_room(self, call: Call, start: Start | str, error: Exception) -> bool:
        run, recompute = self.run, self.run.shared(Recompute)
        if not (run.plan.request.heal and recompute.could_help(call.module)):
            return False
        release_memory(run, error)
        try:
            with unseen(run), self._repeats.rewound(call, start, keeps_graphs=False) as rewound:
                replay = Replay(run, call)
                replay.forward(run.dtype, {})
                rewound.keep(replay)
            obstacle = rewound.obstacle
        except Exception as failure:
            obstacle = why_not(failure)
        if obstacle:
            message = f"The forward pass ran out of memory, and was not tried again, because {obstacle}."
            run.findings.note("not-repeated", f"{message} Add --recompute to the %%amp line.")
        else:
            recompute.come_to_the_rescue(call.module)
        return not obstacle

    def _backward(self, call: BackwardCall) -> None:
        run, calls = self.run, list(self._calls)
        if not call.retain_graph:
            self._calls.clear()
        loss = call.outputs[0] if call.unscaled_loss is None else call.unscaled_loss
        if type(loss) is not Tensor or loss.numel() != 1 or not loss.dtype.is_floating_point or loss.is_meta:
            return
        self._pass_count += 1
        if self._passes and self._passes[-1].is_finite:
            self._passes.pop()
        self._passes.append(current := _Pass(self._finished + 1, loss.detach(), calls))
        may_wait = run.debug or self._pass_count <= WARM_UP
        if (loss.is_cpu or may_wait) and not run.backend.busy_capturing():
            value = loss.item()
            call.loss_value = value if loss.is_cpu else None
            if math.isfinite(value):
                current.is_finite = True
                self._divergence.saw(value)
            else:  # afterwards, when a cure can disturb no graph
                run.events.backward_done.listen(self._backward_done)

    def _backward_done(self, call: BackwardCall) -> None:
        """A loss may be NaN and its gradients finite, and then no overflow has told of it."""
        self.run.events.backward_done.discard(self._backward_done)
        if self._passes and not self._passes[-1].is_finite:
            failed = self._passes.pop()
            self._repeats.undo_spoiled_buffers()
            self._loss_failed(failed, failed.loss.item())

    def _calibrated(self, call: BackwardCall) -> None:
        """Calibration avoids an overflow without a word, by a scale at which the other gradients may underflow."""
        is_low = (self.run.loss_scale or math.inf) < LOW_SCALE
        if is_low or self._pass_count >= WARM_UP:
            self.run.events.backward_done.discard(self._calibrated)
        if is_low and self._passes:
            self._gradients_failed(self._passes[-1], is_hopeless=False)

    def _overflow(self, late: bool) -> None:
        passes = list(self._passes)
        self._passes.clear()
        self._overflows_in_a_row += bool(passes)  # the verdicts on all the passes of a step may come together
        values = [each.loss.item() for each in passes]
        broken = next(
            ((x, value) for x, value in zip(passes, values, strict=True) if not math.isfinite(value)), None
        )
        if broken is not None:
            self._repeats.undo_spoiled_buffers()
            self._loss_failed(*broken)
        elif passes:
            scale = self.run.loss_scale or (math.inf if self.run.plan.loss_scale == "dynamic" else 0.0)
            is_hopeless = not uses_own_scaler(self.run) and scale <= HOPELESS_SCALE
            if is_hopeless or self._overflows_in_a_row == MANY_OVERFLOWS or self._pass_count == 1:
                # A late verdict may be about an earlier batch, so this one can show a cure, but not that there is none.
                self._gradients_failed(passes[-1], is_hopeless and not late)

    def _loss_failed(self, failed: _Pass, value: float) -> None:
        (step, fault), self._fault_of_step = self._fault_of_step or (0, None), None
        if step != failed.step:
            if (self._explanations.has_cause and not self._cures) or not self._is_due("loss"):
                return
            examine = partial(diagnosis.of_forward, dtype=self.run.dtype, explains=not self._cures)
            fault = self._examine(failed, "loss", examine, partial(diagnosis.of_loss, self.run, failed.calls))
        if fault is not None:
            self._suspect_calls = SUSPECT_CALLS * (self._is_fp16 and fault.verdict == UNKNOWN)
            self._explanations.record("loss", failed.step, f"The loss was {word(value)}", fault)

    def _gradients_failed(self, failed: _Pass, is_hopeless: bool) -> None:
        if not self._explanations.has_cause:
            otherwise = partial(diagnosis.of_finite_loss, self.run, failed.loss.item())
            fault = self._examine(failed, "gradient", diagnosis.of_backward, otherwise)
            if fault is not None and is_hopeless:
                self._explanations.record("gradient", failed.step, "The gradients were not finite", fault)

    def _examine(
        self,
        failed: _Pass,
        what: str,
        examine: Callable[[Replay], Fault | None],
        otherwise: Callable[[], Fault],
    ) -> Fault | None:
        """Replays the calls that led to a backward pass. Returns their fault, unless that is now cured."""
        run = self.run
        try:
            if not can_replay_now(run):
                raise CannotRepeat("it ran on another thread")
            calls = [each.get() for each in failed.calls]
            with unseen(run):
                faults = ((call, examine(Replay(run, call))) for call in calls)
                call, fault = next((each for each in faults if each[1]), (None, None))
                fault = fault or otherwise()
        except Exception as error:  # the objects are the user's, and explaining must not fail the cell
            return diagnosis.not_replayed(run, error)
        is_skipped = self._is_fp16 and bool(calls)  # in bf16 a cure would come too late for the weights
        if is_skipped and self._cure((call or calls[-1]).module, fault, what, failed.step + 1):
            return None
        return fault

    def _update(self, optimizer: Optimizer) -> None:
        """In bf16 and fp32 nothing else looks at the gradients."""
        run = self.run
        is_cheap = self._finished < WARM_UP and run.plan.device == "cpu"
        if self._is_fp16 or uses_own_scaler(run) or not (run.debug or is_cheap):
            run.events.update.discard(self._update)
        elif self._passes and has_non_finite_gradient(optimizer):
            self._gradients_failed(self._passes[-1], is_hopeless=True)

    def _update_done(self, optimizer: Optimizer, skipped: bool) -> None:
        if skipped and self.run.loss_scale is None:  # amp_nb's scaler tells of its own overflows
            self._overflow(late=False)
        elif not skipped and self._overflows_in_a_row:
            self._overflows_in_a_row = 0
            self._explanations.forget_unexplained_gradients()
        if self._is_synchronous:
            self._passes.clear()

    def _step(self, kind: StepKind, count: int) -> None:
        if kind == "update" or (kind == "backward" and count > 1):  # after the first pass an update may come
            self._finished = count

    def _new_mode(self, module: nn.Module) -> None:
        if not module.training:  # the last step's overflow may still be on its way
            self._repeats.undo_spoiled_buffers()

    def _late_loss(self, step: int, value: float) -> None:
        if math.isfinite(value):
            if not self._is_synchronous and self.run.plan.device != "xla":
                self._divergence.saw(value)
        else:
            self._explanations.record(
                "loss", step, f"The loss was first {word(value)}", diagnosis.of_late_loss()
            )

    def restore(self) -> None:
        self._calls.clear()
        self._fault_of_step = None

    def conclude(self, error: BaseException | None) -> None:
        self._passes.clear()
        self._explanations.conclude(error)
