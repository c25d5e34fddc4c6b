"""Runs a model's call again, in 16 bits or fp32, and leaves no trace of it."""

import copy
import io
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat import module_state
from amp_nb.compat.compiler import unwrapped
from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Proceed, Wrapper
from amp_nb.core.module_calls import INSIDE, THREAD, plain_call
from amp_nb.core.naming import Line
from amp_nb.diagnose.inputs import copied
from amp_nb.precision.fp32_modules import call_in_fp32
from amp_nb.state.containers import HALVES, map_tensors
from amp_nb.state.random_state import RandomState

MAX_COPIED_BYTES = 256 << 20  # larger weights are shared with the replay rather than copied


class CannotReplay(Exception):
    """The message completes "The batch could not be replayed, because ..."."""


@dataclass(slots=True)
class Call:
    """One outermost call of a model."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: Line | None = None
    with_grad: bool = True
    nodes: range = range(0)  # the sequence numbers of the autograd nodes that it made


class Replay:
    def __init__(self, run: Context, call: Call, without_dropout: bool = False) -> None:
        self.run, self.call = run, call
        self.module = _alone(call.module)
        self._without_dropout = without_dropout

    def forward(
        self,
        dtype: torch.dtype,
        keep: Collection[nn.Module] = (),
        around: Wrapper | None = None,
        then: Callable[[Any], Any] | None = None,
        watcher: Any = None,
    ) -> Any:
        """The output under autocast to `dtype`, with `keep` in fp32 and `around` on every module call.

        Given `then`, the pass builds a graph, and the result is `then(output)`.
        """
        run, device, exact = self.run, self.run.plan.device, dtype not in HALVES
        kept = {id(each) for module in keep for each in module.modules()}

        def keeping(
            module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
        ) -> Any:
            if id(module) in kept:
                return call_in_fp32(device, module, args, kwargs, proceed)
            return proceed(module, args, kwargs)

        try:
            with ExitStack() as stack:
                stack.enter_context(_unseen(run))
                stack.enter_context(torch.set_grad_enabled(self.call.with_grad or then is not None))
                widened = (
                    {id(each) for each in self.module.modules()} if dtype != run.dtype or exact else kept
                )
                self._lend_state(stack, widened, differentiable=then is not None)
                args, kwargs = copied((self.call.args, self.call.kwargs), _widened if exact else lambda t: t)
                matching = _matching_weights if run.plan.casts_weights else None
                for wrapper in filter(None, [matching, keeping if kept else None, around]):
                    run.around_every_module.add(wrapper)
                    stack.callback(run.around_every_module.discard, wrapper)
                as_it_ran = dtype == run.dtype and not exact and id(self.module) not in kept
                door = run.around_outermost.call if as_it_ran else None
                if watcher is not None:
                    stack.enter_context(watcher)
                with autocast_flags(device, not exact, None if exact else dtype):
                    output = replayed(
                        door or run.around_every_module.call or plain_call, self.module, args, kwargs
                    )
                with autocast_flags(device, False):
                    return then(output) if then else map_tensors(output, Tensor.detach)
        except Exception as error:  # the model is the user's, and its second run must never fail the cell
            reason = str(error).partition("\n")[0][:120]
            raise CannotReplay(f"running it again raised {type(error).__name__}: {reason}") from None

    def _lend_state(self, stack: ExitStack, widened: set[int], differentiable: bool) -> None:
        """Give each module copies of its weights, buffers and containers until the stack closes."""
        size = sum(each.numel() * each.element_size() for each in self.module.parameters())
        twins: dict[int, Tensor] = {}

        def twin(tensor: Tensor | None, widen: bool) -> Tensor | None:
            if tensor is None or nn.parameter.is_lazy(tensor):
                return tensor
            if id(tensor) not in twins:
                value = _widened(tensor.detach()) if widen else tensor.detach()
                if not isinstance(tensor, nn.Parameter):
                    twins[id(tensor)] = value.clone()
                else:
                    value = value.clone() if size <= MAX_COPIED_BYTES else value
                    twins[id(tensor)] = nn.Parameter(value, differentiable and tensor.requires_grad)
            return twins[id(tensor)]

        for module in self.module.modules():
            attributes = vars(module)
            stack.callback(_put_back, attributes, dict(attributes))
            for name, value in list(attributes.items()):
                if name in (module_state.PARAMETERS, module_state.BUFFERS) and isinstance(value, dict):
                    attributes[name] = {key: twin(each, id(module) in widened) for key, each in value.items()}
                elif name in module_state.OBSERVING_HOOKS:
                    attributes[name] = type(value)()
                elif isinstance(value, list | dict | set):
                    attributes[name] = copy.copy(value)
                elif type(value) is Tensor:
                    attributes[name] = twin(value, id(module) in widened)
                elif isinstance(value, torch.Generator):
                    attributes[name] = value.clone_state()
                elif self._without_dropout and _is_dropout_rate(module, name, value):
                    attributes[name] = 0.0
            if module.training:  # it reads no statistics, and the first run may have spoiled them
                for name, buffer in module.named_buffers(recurse=False):
                    if name in ("running_mean", "running_var") and not nn.parameter.is_lazy(buffer):
                        buffer.nan_to_num_(0, 0, 0)


def replayed(call: Proceed, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its frame marks where a replay begins on the stack."""
    return call(module, args, kwargs)


def _matching_weights(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Proceed
) -> Any:
    """Autocast leaves these layers alone, and they refuse an fp32 input with 16-bit weights."""
    if isinstance(module, NORMALISATION_LAYERS):
        state = next(filter(Tensor.is_floating_point, [*module.parameters(), *module.buffers()]), None)
        if state is not None and state.dtype in HALVES:
            args = map_tensors(args, lambda each: each.to(state.dtype))
    return proceed(module, args, kwargs)


def _put_back(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.update(before)
    for name in attributes.keys() - before.keys():
        del attributes[name]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def _is_dropout_rate(module: nn.Module, name: str, value: Any) -> bool:
    kind = type(module).__name__.lower()
    is_rate = name in ("p", "rate") and ("drop" in kind or "stochastic" in kind)
    return isinstance(value, float) and 0 < value < 1 and (is_rate or "drop" in name)


def _alone(module: nn.Module) -> nn.Module:
    """The model without its compiler or data-parallel wrapper. One process must start no collective."""
    module = unwrapped(module)
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        module = unwrapped(module.module)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        kinds = {kind for each in module.modules() for kind in type(each).__mro__}
        shared = ("torch.distributed", "torch.nn.parallel", "deepspeed")
        if nn.SyncBatchNorm in kinds or any(kind.__module__.startswith(shared) for kind in kinds):
            raise CannotReplay("the model is shared between processes")
    return module


@contextmanager
def _unseen(run: Context) -> Iterator[None]:
    """Hides work from the probes, the cell's output and the random streams."""
    outermost = [(model, model.last_call_outermost) for model in run.models.by_id.values()]
    with ExitStack() as stack:
        stack.callback(setattr, run, "own_work", run.own_work)
        stack.callback(setattr, THREAD, "where", THREAD.where)
        for model, was in outermost:
            stack.callback(setattr, model, "last_call_outermost", was)
        run.own_work = run.untimed = True
        THREAD.where = INSIDE
        stack.callback(RandomState.capture(run.backend).restore, run.backend)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        yield
