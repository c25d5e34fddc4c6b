"""Runs a call of a model again, on the same inputs and from the same state, and leaves no trace of it."""

import io
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import may_be_recomputed
from amp_nb.compat.compiler import is_compiled, unwrapped
from amp_nb.compat.distributed import has_group
from amp_nb.compat.interrupts import CleanUpStack
from amp_nb.compat.modules import has_lazy_weights, lend_parameters, mute_hooks
from amp_nb.compat.out_of_memory import is_out_of_memory
from amp_nb.compat.writes import Refused, WriteGuard, without_dispatch_modes
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Wrapper
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.logits.deferred import as_computed
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.core.naming import Line
from amp_nb.precision.fp32_modules import Fp32Modules, in_frame
from amp_nb.precision.rule import ops, table
from amp_nb.precision.rule.frames import Choices, Fp32, Frame, Function, RunOp
from amp_nb.precision.rule.table import Op
from amp_nb.precision.widening import call_in_fp32, operands_of
from amp_nb.state.containers import HALVES, map_tensors
from amp_nb.state.random_state import Draws
from amp_nb.state.reachable import CannotRepeat
from amp_nb.state.start import Start

QUIET_SECONDS = 1.0  # after that, the live view tells of each pass
# What these draw depends on their dtype.
_DRAWS = frozenset({"randn", "randn_like", "normal", "bernoulli"})


@dataclass(slots=True)
class Call:
    """One outermost call of a model."""

    module: nn.Module
    args: Args
    kwargs: Kwargs
    line: Line | None = None

    @property
    def arguments(self) -> Args:
        return *self.args, *self.kwargs.values()


def why_not(error: BaseException) -> str:
    """Why a replay failed, to follow "because"."""
    text = str(error).partition("\n")[0][:100].rstrip(".")
    if isinstance(error, CannotRepeat | Refused):
        return text
    return "memory ran out" if is_out_of_memory(error) else f"a replay raised {type(error).__name__}: {text}"


def _replayable(module: nn.Module) -> nn.Module:
    module = unwrapped(module)
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        module = unwrapped(module.module)
    kinds = {kind for each in {type(each) for each in module.modules()} for kind in each.__mro__}
    if any(kind.__name__ == "ScriptModule" for kind in kinds):
        raise CannotRepeat("TorchScript hides its ops")
    if has_group():
        shared = ("torch.distributed", "torch.nn.parallel", "deepspeed")  # one rank must start no collective
        if nn.SyncBatchNorm in kinds or any(kind.__module__.startswith(shared) for kind in kinds):
            raise CannotRepeat("the model is shared between processes")
    if has_lazy_weights(module):
        raise CannotRepeat("its first call makes its weights")
    return module


@contextmanager
def unseen(run: Context) -> Iterator[None]:
    """Hides work from the monitors, the step's time and the user's modes. Replays happen inside it."""
    with CleanUpStack() as stack:
        stack.enter_context(run.working())
        stack.callback(setattr, THREAD, "where", THREAD.where)
        if run.cell_mode is not None and run.cell_mode.suspend():
            stack.callback(run.cell_mode.resume)
        THREAD.where = INSIDE
        run.events.disturbed()
        stack.enter_context(without_dispatch_modes())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if may_be_recomputed():  # the checkpoint around this call would count the replay's tensors as its own
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        stack.enter_context(autocast_flags(run.plan.device, False))
        yield


class Replay:
    """Every pass has dropout off. It raises CannotRepeat or Refused rather than do what it could not undo."""

    def __init__(self, run: Context, call: Call) -> None:
        self.run, self.call, self.model = run, call, _replayable(call.module)
        self._modules = run.shared(Fp32Modules)
        self._inputs = call.args, call.kwargs
        if isinstance(call.module, nn.DataParallel) and call.module.device_ids:
            shares, keyword_shares = call.module.scatter(call.args, call.kwargs, call.module.device_ids)
            self._inputs = shares[0], keyword_shares[0]
        compiles_whole = run.plan.request.compile or any(map(is_compiled, (call.module, self.model)))
        self._is_in_one_graph = compiles_whole and call.module not in self._modules.uncompiled
        self._needs_grad = False  # as a forward that differentiates does
        self.start = Start(run.backend, self.model, call.arguments)
        self.changes: list[Any] = []  # the objects and tensors that the latest pass changed
        self.draws = Draws.NONE
        self._began, self._passes = time.perf_counter(), 0

    def forward(self, dtype: torch.dtype, choices: Choices | None = None, **options: Any) -> Any:
        """The output under autocast to `dtype`, or in fp32. Given any `choices`, compiled code runs under the rule."""
        self._passes += 1
        if time.perf_counter() - self._began > QUIET_SECONDS:
            self._show_progress()
        try:
            return self._forward(dtype, choices, **options)
        except RuntimeError as error:
            if self._needs_grad or "require grad" not in str(error):
                raise
        self._needs_grad = True
        return self._forward(dtype, choices, **options)

    def _show_progress(self) -> None:
        self.run.details["replay"] = self._passes
        try:
            self.run.events.tick()
        finally:
            del self.run.details["replay"]

    def _forward(
        self,
        dtype: torch.dtype,
        choices: Choices | None,
        run_op: RunOp = ops.run_op,
        around: Wrapper | None = None,
        watcher: AbstractContextManager[None] | None = None,
        then: Callable[[Any], Any] | None = None,
    ) -> Any:
        """`around` wraps each module call. Given `then`, it builds a graph, and returns `then(output)`."""
        run, is_low, chain = self.run, dtype in HALVES, self.run.around_every_module
        with CleanUpStack() as stack:
            guard = self._leave_no_trace(stack, with_grad=then is not None or self._needs_grad)
            treatment = self._modules.treatment(
                choices, next(x for x in (dtype, run.dtype, *HALVES) if x in HALVES)
            )
            treatment.run_op, treatment.is_replay = partial(self._run_op, run_op, guard, stack), True
            treatment.compiles = choices is None and self.call.module not in self._modules.uncompiled
            if self._is_in_one_graph and choices is None:
                treatment.has_rule, treatment.levels = False, {}
            stack.callback(chain.end_with, chain.last)
            chain.end_with(self._modules.call)
            if around is not None:
                stack.callback(chain.discard, around)
                chain.add(around)
            # Only the run's own way of calling casts the inputs of a model whose weights were converted.
            casts_inputs = is_low and run.plan.casts_weights and self.model is self.call.module
            call = (casts_inputs and run.around_outermost.call) or chain.call or chain.last
            args, kwargs = map_tensors(self._inputs, self._detached)
            stack.enter_context(watcher or nullcontext())
            caller = Frame(treatment, None, None if is_low else Fp32.WHOLE)
            with autocast_flags(run.plan.device, is_low, treatment.dtype if is_low else None):
                output = replayed(caller, call, self.model, args, kwargs)
            return map_tensors(output, _own_copy) if then is None else then(output)

    def _leave_no_trace(self, stack: ExitStack, with_grad: bool) -> WriteGuard:
        stack.callback(self.start.restore)
        guard = WriteGuard(stack.enter_context(ExitStack()))
        stack.callback(self._note_changes, guard)
        for array in self.start.large_arrays():
            stack.callback(setattr, array.flags, "writeable", array.flags.writeable)
            array.flags.writeable = False
        mute_hooks(self.model, stack)
        if with_grad:
            lend_parameters(self.model, stack)
        stack.enter_context(torch.set_grad_enabled(with_grad))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        if self.run.plan.device != "xla":  # which shows a dispatch mode no writes
            stack.callback(guard.stop)
            guard.start()
        return guard

    def _note_changes(self, guard: WriteGuard) -> None:
        self.changes = [*self.start.changes(), *guard.written.values()]
        self.draws = max(self.draws, self.start.draws())

    def _leave_out_dropout(self, frame: Frame) -> None:
        if frame.module is not None and frame.module.training:  # the real call draws its masks
            self.draws = max(self.draws, Draws.SOME)

    def _detached(self, tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(self._needs_grad) if tensor.requires_grad else tensor

    def _run_op(
        self,
        run_op: RunOp,
        guard: WriteGuard,
        undo: ExitStack,
        frame: Frame,
        op: Op,
        function: Function,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        if op.name == "attribute" and function.__name__ == "__set__":  # such as `weight.data = ...`
            undo.callback(function, args[0], function.__self__.__get__(args[0]))  # type: ignore[attr-defined]
            guard.written[id(args[0])] = args[0]
        elif op.name == "backward":
            raise CannotRepeat("its forward calls backward")
        elif "dropout" in op.name and args:
            self._leave_out_dropout(frame)
            return args[0]
        elif op.name in table.ATTENTION or op.name in table.RECURRENT:
            self._leave_out_dropout(frame)
            args, kwargs = _without_dropout(op, args, kwargs)
        elif frame.treatment.device == "xla" and (op.in_place or op.name in table.NORMS):
            for tensor in operands_of(args, kwargs)[:1] if op.in_place else operands_of(args, kwargs)[1:]:
                if op.in_place or not isinstance(tensor, nn.Parameter):
                    guard.keep(tensor)
        if op.name not in _DRAWS:
            return run_op(frame, op, function, args, kwargs)
        dtype = kwargs.get("dtype") or next((each.dtype for each in operands_of(args, kwargs)), None)
        drawn = call_in_fp32(frame.treatment.device, op, function, args, kwargs)
        return drawn.to(dtype) if dtype in HALVES and frame.level is None else drawn


def _own_copy(tensor: Tensor) -> Tensor:
    """A small output may be a buffer, whose value is about to be put back."""
    return tensor.detach().clone() if tensor.numel() < 2**16 else as_computed(tensor)


def _without_dropout(op: Op, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if op.name in table.RECURRENT:
        return tuple(0.0 if type(each) is float else each for each in args), kwargs
    if op.name == "multi_head_attention_forward":
        return args, {**kwargs, "training": False}
    return (args, {**kwargs, "dropout_p": 0.0}) if len(args) < 5 else ((*args[:4], 0.0, *args[5:]), kwargs)


def replayed(frame: Frame, call: Function, *arguments: Any) -> Any:
    """Its frame marks where a replay begins on the stack."""
    return in_frame(frame, call, *arguments)
