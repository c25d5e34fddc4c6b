"""Calls a model again on one batch, and leaves no trace of it."""

import io
import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amp_nb.compat.autograd import node_of, walk
from amp_nb.compat.compiler import unwrapped
from amp_nb.compat.dispatch import may_be_recomputed
from amp_nb.compat.interrupts import CleanUpStack
from amp_nb.compat.module_hooks import mute_hooks, swap_buffers, swap_parameters
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Kwargs
from amp_nb.core.module_calls import INSIDE, THREAD, plain_call
from amp_nb.diagnose.check.outputs import Output, read, sample
from amp_nb.diagnose.check.replay_modes import AsItRuns, ReplayMode, wavy
from amp_nb.precision.scaling.discarding import discarding_gradients
from amp_nb.precision.scaling.gradients import real_values
from amp_nb.state.containers import floats_in, map_tensors, tensors_in
from amp_nb.state.random_state import RandomState
from amp_nb.state.rollback import CannotRollBack, Rollback

Mode = TypeVar("Mode", bound=ReplayMode)
# What a check may add to the peak: this share of it, or an amount too small to matter on any device.
SPARE_SHARE, SPARE_BYTES = 0.04, 4 << 20
SPARE_BYTES_IF_SLICEABLE = 1 << 18


@dataclass(frozen=True)
class Pass:
    outputs: list[Output]
    largest_gradient: float | None  # None if no backward pass ran
    random_state: RandomState  # after the call


def replayable(module: nn.Module) -> nn.Module:
    """The model without its compiler or data-parallel wrapper. Raises CannotRollBack if it cannot run twice."""
    module = unwrapped(module)
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        module = unwrapped(module.module)
    kinds = {kind for each in {type(each) for each in module.modules()} for kind in each.__mro__}
    if any(kind.__name__ == "ScriptModule" for kind in kinds):
        raise CannotRollBack("TorchScript hides its ops")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        shared = ("torch.distributed", "torch.nn.parallel", "deepspeed")  # one rank must start no collective
        if nn.SyncBatchNorm in kinds or any(kind.__module__.startswith(shared) for kind in kinds):
            raise CannotRollBack("the model is shared between processes")
    return module


@contextmanager
def unseen(run: Context) -> Iterator[None]:
    """Hides work from the monitors, the step's time and the cell's output."""
    with CleanUpStack() as stack:
        stack.enter_context(run.working())
        stack.callback(setattr, THREAD, "where", THREAD.where)
        if run.cell_mode is not None and run.cell_mode.suspend():
            stack.callback(run.cell_mode.resume)
        THREAD.where, run.untimed = INSIDE, True
        if may_be_recomputed():  # the checkpoint around this call would count the replay's tensors as its own
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        yield


class Passes:
    """Use it inside `unseen`. Every pass starts from the same state and the same random numbers."""

    def __init__(
        self, run: Context, called: nn.Module, args: Args, kwargs: Kwargs, dtype: torch.dtype
    ) -> None:
        self.run, self.dtype = run, dtype
        self.model = replayable(called)
        self.is_training = called.training and torch.is_grad_enabled()
        if isinstance(called, nn.DataParallel) and called.device_ids:
            shares, keyword_shares = called.scatter(args, kwargs, called.device_ids)
            args, kwargs = shares[0], keyword_shares[0]
        self.inputs = args, kwargs
        self.weight_bytes = sum(each.numel() * each.element_size() for each in self.model.parameters())
        self.spare_bytes = max(int(SPARE_SHARE * self.weight_bytes), SPARE_BYTES)
        self._was_called_itself = self.model is called
        self._needs_grad = False  # as a forward that differentiates does
        self._rollback = Rollback(self.inputs, [self.model])
        self._random_state = RandomState.capture(run.backend)

    def mode(self, kind: type[Mode]) -> Mode:
        return kind(self.run.plan.device, self.dtype, self._rollback, self.spare_bytes)

    @property
    def rows(self) -> int:
        return next((len(each) for each in tensors_in(self.inputs) if each.dim()), 0)

    def take_rows(self, count: int) -> None:
        rows = self.rows
        self.inputs = map_tensors(self.inputs, lambda x: x[:count] if x.dim() and len(x) == rows else x)

    def forward(self, mode: ReplayMode, seed_size: float | None = None, reseed: int = 0) -> Pass:
        """With `seed_size`, a backward pass follows, from made-up output gradients of that size."""
        try:
            return self._pass(mode, seed_size, reseed)
        except RuntimeError as error:
            if self._needs_grad or "require grad" not in str(error):
                raise
        self._needs_grad = True
        return self._pass(mode, seed_size, reseed)

    @contextmanager
    def repeating(self, with_grad: bool) -> Iterator[list[nn.Parameter]]:
        """Around one call and its backward pass. Gives the weights that `autograd.grad` may be asked for."""
        run = self.run
        with CleanUpStack() as stack:
            stack.callback(self._random_state.restore, run.backend)
            stack.callback(self._rollback.restore)
            for model in filter(None, map(run.models.by_id.get, map(id, self.model.modules()))):
                stack.callback(setattr, model, "last_call_outermost", model.last_call_outermost)
            mute_hooks(self.model, stack)
            stack.enter_context(torch.set_grad_enabled(with_grad or self._needs_grad))
            stack.enter_context(autocast_flags(run.plan.device, False))
            swap_buffers(self.model, _alias)
            yield self._lend_weights() if torch.is_grad_enabled() else []

    def call(self, mode: ReplayMode) -> Any:
        """Inside `repeating`, the model's output."""
        run, is_low = self.run, isinstance(mode, AsItRuns)
        args, kwargs = map_tensors(self.inputs, self._detached)
        # Only the run's own way of calling casts the inputs of a model whose weights were converted.
        casts_inputs = is_low and self._was_called_itself and run.plan.casts_weights
        call = (casts_inputs and run.around_outermost.call) or run.around_every_module.call or plain_call
        with autocast_flags(run.plan.device, is_low, mode.dtype), mode:
            return call(self.model, args, kwargs)

    def _pass(self, mode: ReplayMode, seed_size: float | None, reseed: int) -> Pass:
        with self.repeating(with_grad=seed_size is not None) as weights:
            if reseed:
                torch.manual_seed(reseed)
                random.seed(reseed)
            output = self.call(mode)
            outputs, drew = sample(output), RandomState.capture(self.run.backend)
            roots = _roots_of(output)
            del output
            return Pass(
                outputs, None if seed_size is None else _largest_gradient(roots, weights, seed_size), drew
            )

    def _lend_weights(self) -> list[nn.Parameter]:
        """Stand-ins that share the weights' memory, so that no hook or .grad of the real ones is touched."""
        stand_ins: dict[int, nn.Parameter] = {}

        def stand_in(weight: nn.Parameter) -> nn.Parameter:
            if weight.requires_grad and type(weight) is nn.Parameter and id(weight) not in stand_ins:
                stand_ins[id(weight)] = nn.Parameter(weight.data)
            return stand_ins.get(id(weight), weight)

        swap_parameters(self.model, stand_in)
        return list(stand_ins.values())

    def _detached(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return _alias(tensor)
        return tensor.data.requires_grad_(self._needs_grad)


def _alias(tensor: Tensor) -> Tensor:
    """The same memory with a version counter of its own, since a real backward pass may be yet to come."""
    return tensor.data if type(tensor) is Tensor and not vars(tensor) and not tensor.requires_grad else tensor


def _roots_of(output: Any) -> list[Tensor]:
    """A model that returns its own loss is differentiated through that alone."""
    outputs = [each for each in floats_in(output) if each.requires_grad]
    return [each for each in outputs if not each.dim()] or outputs


def _largest_gradient(roots: list[Tensor], weights: list[nn.Parameter], seed_size: float) -> float | None:
    if not roots or not weights:
        return None
    peaks: list[Tensor] = []

    def observe(gradient: Tensor) -> None:
        if (values := real_values(gradient)).numel():
            peaks.append(torch.stack(values.aminmax()).abs().max())

    # A loss is a mean over many values, so its gradient has to start larger than each of theirs.
    seeds = [wavy(x).mul_(seed_size) if x.dim() else torch.full_like(x, seed_size * 2**14) for x in roots]
    try:
        with discarding_gradients(walk(map(node_of, roots)), weights, observe):
            rest = torch.autograd.grad(roots, weights, seeds, allow_unused=True)
    except RuntimeError:  # a re-entrant checkpoint refuses autograd.grad, or memory ran out
        return None
    for gradient in rest:
        if gradient is not None:
            observe(gradient)
    values = read(peaks)
    return (max(values) if all(map(math.isfinite, values)) else math.inf) if values else None
