"""Scales each backward pass going in and unscales it coming out, so that the cell sees true gradients."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, Engine, Graph, walk
from amp_nb.core.context import Context
from amp_nb.core.scaler import Scaler
from amp_nb.precision.scaling.agreement import Peers
from amp_nb.precision.scaling.calibration import calibrate
from amp_nb.precision.scaling.gradients import ScaledGradients, all_finite, any_of, largest, not_finite, times
from amp_nb.precision.scaling.hooks import GradientHooks
from amp_nb.precision.scaling.own_scaler import OwnScaler
from amp_nb.precision.scaling.spoiled import SpoiledLeaves
from amp_nb.spec.advice import wider_range
from amp_nb.spec.loss_scale import MIN_SCALE, LossScale
from amp_nb.state.carried import carried_by, carry
from amp_nb.state.models import Model

MAX_UNREAD_VERDICTS = 256
PROMPT_STEPS = 100  # after a late verdict, so that the next overflow is pinned on its own batch


@dataclass
class _Verdict:
    """Whether a pass overflowed, while that is known only to the device."""

    flag: Tensor
    scale: float
    tensors: list[Tensor]
    losses: list[Tensor]


class LossScaler(Scaler):
    def __init__(self, run: Context, own_scaler: OwnScaler, scale: LossScale | None = None) -> None:
        super().__init__(run)
        fixed = run.plan.loss_scale
        if isinstance(fixed, float):
            scale = LossScale(fixed, dynamic=False, known=True)
        self.scale = scale or LossScale()
        self.peers = Peers()
        self._may_inherit = scale is None
        self._own_scaler, self._casts_weights = own_scaler, run.plan.casts_weights
        self._hooks = GradientHooks(self._add_retained)
        self._gradients: ScaledGradients | None = None
        self._spoiled = SpoiledLeaves()
        self._unread: list[_Verdict] = []
        self._lock = threading.RLock()
        self._backed_off = False
        self._passes_since_update = self._prompt_until = 0
        self._accumulates = False  # whether the last optimizer step followed several passes
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that the scale belongs to
        self._newcomers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # called since the last backward pass
        self._trained_before = False
        run.events.model.listen(self._new_model)

    def install(self, stack: ExitStack) -> None:
        self._hooks.install(stack)

    def current(self) -> LossScale:
        self.read_verdicts()
        return self.scale

    def load(self, scale: LossScale) -> None:
        if self.scale.dynamic:
            self.scale, self._may_inherit = scale, False

    def restore(self) -> None:
        self.read_verdicts()
        self._carry_scale()

    def _carry_scale(self) -> None:
        if self.scale.dynamic and self.scale.known:
            for module in list(self._trained):
                if carried_by(module).scale is not self.scale:
                    carry(module, replace(carried_by(module), scale=self.scale))

    def note_torch_func(self) -> None:
        self.run.findings.note(
            "torch-func-unscaled",
            "Gradients from torch.func and vmap get no loss scaling, so very small ones can round to "
            f"zero in fp16. If learning stalls, use {wider_range(self.run.plan.runtime)}.",
        )

    def backward(self, call: BackwardCall, engine: Engine) -> Any:
        __tracebackhide__ = True
        observed = {dtype for _, dtype in self.run.observed}
        if self._own_scaler.active or ("bfloat16" in observed and "float16" not in observed):
            return call.run(engine)
        with self._lock:
            graph = walk(call.roots())
            if self._newcomers:
                self._choose_scale(graph)
            try:
                with self.peers.during(call, graph):
                    calibrate(self.run, self.scale, self._hooks, call, graph, engine, self.peers.alone)
                    self._backed_off = False
                    if self._spoiled and call.accumulate_grad:
                        self._spoiled.before_pass()
                    return (self._accumulate if call.accumulate_grad else self._grad)(call, graph, engine)
            finally:
                self.run.loss_scale = self.scale.value

    def join(self, call: BackwardCall) -> None:
        """A pass inside a pass, as in a re-entrant checkpoint: its seeds are scaled, its leaves are new."""
        if self._gradients is not None:
            graph = walk(call.roots())
            self._hooks.cover(graph)
            if call.accumulate_grad:
                self._gradients.add_nested(self.peers.receivers(graph.leaves))

    def _add_retained(self, tensor: Tensor) -> None:
        if self._gradients is not None:
            self._gradients.add([tensor])

    def spoiled(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's step must be skipped."""
        if self._passes_since_update:
            self._accumulates, self._passes_since_update = self._passes_since_update > 1, 0
        self.read_verdicts()
        return bool(self._spoiled) and self._spoiled.used_by(optimizer)

    def worth_repeating(self, optimizer: Optimizer) -> bool:
        return self.spoiled(optimizer) and self._backed_off

    def read_verdicts(self) -> None:
        if self._unread:
            unread, self._unread = self._unread, []
            flags = torch.stack([verdict.flag for verdict in unread]).tolist()
            for verdict, overflowed in zip(unread, flags, strict=True):
                if overflowed:
                    self._record_overflow(verdict.scale, verdict.tensors, verdict.losses, late=True)
                else:
                    self.scale.succeeded(verdict.scale)
            self.run.loss_scale = self.scale.value

    def _accumulate(self, call: BackwardCall, graph: Graph, engine: Engine) -> Any:
        __tracebackhide__ = True
        named = [each for each in call.inputs if isinstance(each, Tensor)] if call.inputs else None
        receivers = named or self.peers.receivers(graph.leaves)
        result, gradients, flag, postponed = self._scaled_pass(call, graph, engine, receivers)
        self._passes_since_update += 1
        if flag is not None and self._leaves_verdict_on_device(flag, gradients) and not postponed:
            gradients.zero_if(flag)
            losses = [output.detach() for output in call.outputs if isinstance(output, Tensor)]
            self._unread.append(_Verdict(flag, gradients.scale, gradients.tensors, losses))
        elif self.peers.any_overflow(flag is not None and bool(flag.item())):
            gradients.zero()
            self._record_overflow(gradients.scale, gradients.tensors, call.outputs)
        else:
            peak = None if self.scale.known else self.peers.largest(gradients.scaled_peak())
            self.scale.succeeded(gradients.scale, peak)
        if self._spoiled:
            self._spoiled.after_pass()
        for hook in postponed:
            hook()
        return result

    def _leaves_verdict_on_device(self, flag: Tensor, gradients: ScaledGradients) -> bool:
        """While gradients accumulate, the optimizer step reads all the verdicts with one wait."""
        if len(self._unread) >= MAX_UNREAD_VERDICTS:
            self.read_verdicts()
        waits = self.run.backend.asynchronous and flag.device.type == self.run.plan.device
        return (
            waits
            and self._accumulates
            and self.run.steps >= self._prompt_until
            and self.scale.known
            and self.peers.alone
            and gradients.can_zero_on_device()
        )

    def _grad(self, call: BackwardCall, graph: Graph, engine: Engine) -> Any:
        """`autograd.grad`, which a gradient penalty may call in some processes only: no peer is asked."""
        __tracebackhide__ = True
        scale = self.scale.value
        while True:
            results, _, _, _ = self._scaled_pass(call, graph, engine, [], scale)
            flag = any_of([not_finite(each) for each in results if each is not None])
            if flag is None or not flag.item():
                break
            curable = self.scale.dynamic and scale > MIN_SCALE and all_finite(call.outputs)
            if curable and call.retain_graph:
                scale /= 4
                continue
            if not call.create_graph:  # otherwise the infinity reaches the next pass, which is skipped
                self._record_overflow(
                    scale,
                    [each for each in call.inputs if isinstance(each, Tensor)],
                    call.outputs,
                    alone=True,
                )
                return tuple(None if each is None else torch.zeros_like(each) for each in results)
            break
        if self.peers.alone and scale < self.scale.value:
            self.scale.overflowed(scale * 2)
        elif self.peers.alone and not call.create_graph:
            self.scale.succeeded(scale, None if self.scale.known else largest(results))
        with torch.set_grad_enabled(call.create_graph):
            return tuple(None if each is None else times(each, 1 / scale) for each in results)

    def _scaled_pass(
        self,
        call: BackwardCall,
        graph: Graph,
        engine: Engine,
        receivers: list[Tensor],
        scale: float | None = None,
    ) -> tuple[Any, ScaledGradients, Tensor | None, list[Callable[[], None]]]:
        __tracebackhide__ = True
        run, scale = self.run, scale or self.scale.value
        gradients = self._gradients = ScaledGradients(scale, call.create_graph, self._casts_weights)
        consistent = False
        try:
            run.own_work = True
            gradients.add(receivers)
            if retained := self._hooks.retained(graph):
                gradients.add(retained)
            seeds = [None if seed is None else times(seed, scale) for seed in call.seeds]
            self._hooks.begin(scale, graph)
            run.own_work = False
            try:
                result = call.run(engine, seeds)
            except Exception:
                gradients.unscale()
                consistent = True
                raise
            run.own_work = True
            flag = gradients.unscale()
            consistent = True
        finally:
            run.own_work, self._gradients = False, None
            postponed = list(self._hooks.end())
            if not consistent:  # interrupted, with some gradients scaled and some not
                gradients.drop()
        return result, gradients, flag, postponed

    def _record_overflow(
        self,
        scale: float,
        tensors: list[Tensor],
        losses: Sequence[Any],
        alone: bool = False,
        late: bool = False,
    ) -> None:
        self._spoiled.add(tensors)
        broken = float(not all_finite(losses))
        # A loss that is not finite is no fault of the scale.
        if not (broken if alone else self.peers.largest(broken)) and (self.peers.alone or not alone):
            before = self.scale.value
            self.scale.overflowed(scale)
            self._backed_off = self.scale.value < before
        if late or self.run.steps < self._prompt_until:
            self._prompt_until = self.run.steps + PROMPT_STEPS
        self.run.events.overflow(late)

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights:
            self._newcomers.add(module)

    def _choose_scale(self, graph: Graph) -> None:
        """A model goes on from the scale of its last run. The next model of a sweep starts afresh."""
        newcomers, self._newcomers = list(self._newcomers), weakref.WeakSet()
        if self.scale.dynamic and self._trained_before and self._is_next_in_a_sweep(newcomers, graph):
            self.read_verdicts()
            self._carry_scale()
            self._trained.clear()
            self.scale = replace(
                self.scale, value=LossScale.value, known=False, clean_passes=0, checked=set()
            )
            self._may_inherit = True
        if self._may_inherit:
            self._may_inherit = False
            if inherited := next(filter(None, (carried_by(each).scale for each in newcomers)), None):
                self.scale = replace(inherited, checked=set())
        self._trained.update(newcomers)
        self._trained_before = True

    def _is_next_in_a_sweep(self, newcomers: list[nn.Module], graph: Graph) -> bool:
        """Not a GAN's second model, which comes in the first step, nor a new head on a backbone in training."""
        if self.run.steps < 2 or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        weights = {id(weight) for module in newcomers for weight in module.parameters()}
        return all(id(leaf) in weights for leaf in graph.leaves if isinstance(leaf, nn.Parameter))
