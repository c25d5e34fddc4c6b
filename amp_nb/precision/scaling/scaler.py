"""Scales each backward pass going in and unscales it coming out, so that the cell sees true gradients."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, Engine, Graph, walk
from amp_nb.core.context import Context
from amp_nb.core.scaler import Scaler
from amp_nb.precision.scaling.agreement import Peers
from amp_nb.precision.scaling.calibration import calibrate
from amp_nb.precision.scaling.device_skips import DeviceSkips
from amp_nb.precision.scaling.functions import UserFunctions
from amp_nb.precision.scaling.gradients import (
    Factor,
    ScaledGradients,
    all_finite,
    any_of,
    largest,
    not_finite,
    on_device,
    times,
)
from amp_nb.precision.scaling.hooks import PATCHES, GradientHooks
from amp_nb.precision.scaling.own_scaler import OwnScaler
from amp_nb.precision.scaling.spoiled import SpoiledLeaves
from amp_nb.precision.scaling.torch_func import TRANSFORM, TorchFunc
from amp_nb.spec.advice import wider_range
from amp_nb.spec.loss_scale import MIN_SCALE, LossScale
from amp_nb.state.carried import carried_by, carry
from amp_nb.state.models import Model

MAX_UNREAD_VERDICTS = 256


@dataclass
class _Verdict:
    """Whether a pass overflowed, while that is known only to the device."""

    flag: Tensor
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
        self._own_scaler = own_scaler
        self._stay_wide = (nn.Parameter,) if run.plan.casts_weights else ()  # for their master copies
        self._hooks = GradientHooks()
        self._functions: UserFunctions | None = None  # those of the pass that is running
        self._spoiled = SpoiledLeaves()
        self._lock = threading.RLock()
        self._backed_off = False
        # Verdicts stay on the device where reading each at once would wait more often than GradScaler does.
        self._skips = run.shared(DeviceSkips)
        self._unread: list[_Verdict] = []  # of the passes since the last optimizer step
        self._passes_since_update = 0
        self._accumulates = self._is_fused = False  # as of the last optimizer step
        self._skipping: Tensor | None = None  # the flag of that step, until the next pass
        self._passes_in_flight = 0  # those whose verdict is on its way to the host
        self._device_scale: tuple[float, Tensor] | None = None  # the host's scale, and the device's later one
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that the scale belongs to
        self._newcomers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # called since the last backward pass
        self._trained_before = False
        run.events.model.listen(self._new_model)

    def install(self, stack: ExitStack) -> None:
        for patch in PATCHES:
            patch.install(stack, self._hooks)
        if self.run.plan.request.heal and not self.run.plan.casts_weights:
            TRANSFORM.install(stack, self.run.shared(TorchFunc))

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
        if not self.run.shared(TorchFunc).ran_in_fp32:
            self.run.findings.note(
                "torch-func-unscaled",
                "Gradients that are batched or come from torch.func got no loss scaling, so very small ones "
                f"can round to zero in fp16. If learning stalls, use {wider_range(self.run.plan.runtime)}.",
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
                    self._backed_off, self._skipping = False, None
                    if self._spoiled and call.accumulate_grad:
                        self._spoiled.before_pass()
                    return (self._accumulate if call.accumulate_grad else self._grad)(call, graph, engine)
            finally:
                self.run.loss_scale = self.scale.value

    def join(self, call: BackwardCall) -> None:
        """A pass inside a pass, as in a re-entrant checkpoint: its seeds are scaled, its leaves are new."""
        if self._hooks.gradients is None:
            return
        graph = walk(call.roots())
        self._hooks.cover(graph)
        receivers = self.peers.receivers(graph.leaves) if call.accumulate_grad else []
        if self._functions is not None:
            self._functions.cover(graph)
            receivers = self._functions.join(call, receivers)
        self._hooks.gradients.add_nested(receivers)

    def spoiled(self, optimizer: Optimizer) -> bool:
        """Whether the host must skip this optimizer's step."""
        if self._passes_since_update:
            self._accumulates, self._passes_since_update = self._passes_since_update > 1, 0
        self._is_fused = self._skips.suits(optimizer)
        passes = self.scale.clean_passes + self._passes_in_flight + len(self._unread)
        may_grow = self.scale.dynamic and passes >= self.scale.growth_interval  # which only the host does
        if self._unread and self._is_fused and not (self._spoiled or may_grow):
            self._skip_on_device(optimizer)
        elif self._skipping is not None and self._is_fused:  # another optimizer for the same passes
            self._skips.skip_if(optimizer, [self._skipping])
        else:
            self.read_verdicts()
            return bool(self._skipping) or (bool(self._spoiled) and self._spoiled.used_by(optimizer))
        return False

    def worth_repeating(self, optimizer: Optimizer) -> bool:
        return self.spoiled(optimizer) and self._backed_off

    def _scale_in_use(self) -> Factor:
        known = self._device_scale
        return known[1] if known and known[0] == self.scale.value else self.scale.value

    def _skip_on_device(self, optimizer: Optimizer) -> None:
        """The device backs the scale off too, so no result depends on how far it lags behind the host."""
        unread, self._unread = self._unread, []
        with self.run.working():
            flag = self._skipping = torch.stack([verdict.flag for verdict in unread]).max()
            broken = any_of([not_finite(loss) for verdict in unread for loss in verdict.losses])
            is_scales_fault = flag if broken is None else flag * (1 - broken.to(flag.device))
            if self.scale.dynamic:
                used = on_device(self._scale_in_use(), flag.device)
                lowered = (used * self.scale.backoff_factor).clamp_(min=MIN_SCALE)
                self._device_scale = self.scale.value, torch.where(is_scales_fault > 0, lowered, used)
        self._passes_in_flight += len(unread)
        self._skips.skip_if(optimizer, [flag, is_scales_fault], partial(self._step_judged, len(unread)))

    def _step_judged(self, passes: int, overflowed: float, is_scales_fault: float) -> None:
        self._passes_in_flight -= passes
        if is_scales_fault:
            self.scale.overflowed(self.scale.value)
            self.run.loss_scale = self.scale.value
        if overflowed:
            self.run.events.overflow(True)
        else:
            self.scale.clean_passes += passes

    def read_verdicts(self) -> None:
        self._skips.collect(wait=True)
        self._device_scale = None
        if not self._unread:
            return
        unread, self._unread, used = self._unread, [], self.scale.value
        flags = torch.stack([verdict.flag for verdict in unread]).tolist()
        for verdict, overflowed in zip(unread, flags, strict=True):
            if overflowed:
                self._record_overflow(used, verdict.tensors, verdict.losses, late=True)
            else:
                self.scale.succeeded(used)
        self.run.loss_scale = self.scale.value

    def _accumulate(self, call: BackwardCall, graph: Graph, engine: Engine) -> Any:
        """`backward()`, which adds to each leaf's `.grad`."""
        __tracebackhide__ = True
        may_be_late = (self._accumulates or self._is_fused) and self._skips.may_be_late()
        may_be_late = may_be_late and self.scale.known and self.peers.alone and not call.create_graph
        if not may_be_late or len(self._unread) >= MAX_UNREAD_VERDICTS:
            self.read_verdicts()
        named = [each for each in call.inputs if isinstance(each, Tensor)] if call.inputs else None
        receivers = named or self.peers.receivers(graph.leaves)
        gradients = ScaledGradients(self._scale_in_use(), call.create_graph, self._stay_wide)
        result, flag, postponed = self._scaled_pass(call, graph, engine, gradients, receivers)
        self._passes_since_update += 1
        if may_be_late and not postponed and flag is not None and flag.device.type == self.run.plan.device:
            gradients.zero_if(flag)
            losses = [output.detach() for output in call.outputs if isinstance(output, Tensor)]
            self._unread.append(_Verdict(flag, gradients.tensors, losses))
        else:
            self._judge_now(call, gradients, self.peers.any_overflow(bool(flag)))
        if self._spoiled:
            self._spoiled.after_pass()
        for hook in postponed:
            hook()
        return result

    def _judge_now(self, call: BackwardCall, gradients: ScaledGradients, overflowed: bool) -> None:
        used = float(gradients.scale)
        if overflowed:
            gradients.zero()
            self._record_overflow(used, gradients.tensors, call.outputs)
        elif self.scale.known:
            self.scale.succeeded(used)
        else:
            peak = largest(tensor.grad for tensor in gradients.tensors) * used
            self.scale.succeeded(used, self.peers.largest(peak if math.isfinite(peak) else 0.0))

    def _grad(self, call: BackwardCall, graph: Graph, engine: Engine) -> Any:
        """`autograd.grad`, which a gradient penalty may call in some processes only: no peer is asked."""
        __tracebackhide__ = True
        scale = self.scale.value
        while True:
            gradients = ScaledGradients(scale, call.create_graph, self._stay_wide)
            results, flag, _ = self._scaled_pass(call, graph, engine, gradients, [])
            flags = [not_finite(each) for each in results if each is not None]
            if not any_of(flags if flag is None else [flag, *flags]):
                break
            curable = self.scale.dynamic and scale > MIN_SCALE and all_finite(call.outputs)
            if curable and call.retain_graph:
                scale /= 4
                continue
            if not call.create_graph:  # otherwise the infinity reaches the next pass, which is skipped
                inputs = [each for each in call.inputs if isinstance(each, Tensor)]
                self._record_overflow(scale, inputs, call.outputs, alone=True)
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
        gradients: ScaledGradients,
        receivers: list[Tensor],
    ) -> tuple[Any, Tensor | None, list[Callable[[], None]]]:
        """Returns the engine's result, the pass's flag, and the hooks that had to wait for true gradients."""
        __tracebackhide__ = True
        run, consistent = self.run, False
        try:
            run.own_work = True
            gradients.add([*receivers, *self._hooks.retained(graph)])
            seeds = [None if seed is None else times(seed, gradients.scale) for seed in call.seeds]
            self._hooks.begin(gradients, graph)
            if graph.functions and run.plan.request.heal:
                self._functions = UserFunctions(gradients, run.plan.device)
                self._functions.cover(graph)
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
            run.own_work, functions, self._functions = False, self._functions, None
            postponed = list(self._hooks.end())
            if functions is not None:
                functions.end()
            if not consistent:  # interrupted, with some gradients scaled and some not
                gradients.drop()
        return result, flag, postponed

    def _record_overflow(
        self,
        scale: float,
        tensors: list[Tensor],
        losses: Sequence[Any],
        alone: bool = False,
        late: bool = False,
    ) -> None:
        """`alone`: the other processes know nothing of this pass, so a scale that they share must not move."""
        self._spoiled.add(tensors)
        broken = float(not all_finite(losses))
        # A loss that is not finite is no fault of the scale.
        if not (broken if alone else self.peers.largest(broken)) and (self.peers.alone or not alone):
            before = self.scale.value
            self.scale.overflowed(scale)
            self._backed_off = self.scale.value < before
        self._skips.overflowed(late)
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
