"""Scales each backward pass going in and unscales it coming out, so that the cell sees true gradients."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall, Engine, Graph, walk
from amp_nb.compat.distributed import has_group
from amp_nb.core.context import Context
from amp_nb.core.scaler import Scaler
from amp_nb.precision.scaling.calibration import OnTheWay, calibrate
from amp_nb.precision.scaling.functions import UserFunctions
from amp_nb.precision.scaling.gradients import ScaledGradients, all_finite, any_of, largest, not_finite, times
from amp_nb.precision.scaling.hooks import GradientHooks
from amp_nb.precision.scaling.own_scaler import OwnScaler
from amp_nb.precision.scaling.ranks import Peers
from amp_nb.precision.scaling.torch_func import TorchFunc
from amp_nb.precision.scaling.verdicts import Verdicts
from amp_nb.spec.loss_scale import MIN_SCALE, LossScale
from amp_nb.state.carried import carried_by, carry
from amp_nb.state.models import Model


class LossScaler(Scaler):
    def __init__(self, run: Context, scale: LossScale | None = None) -> None:
        super().__init__(run)
        fixed = run.plan.loss_scale
        if isinstance(fixed, float):
            scale = LossScale(fixed, dynamic=False, known=True)
        self._may_inherit = scale is None
        self._verdicts = Verdicts(run, scale or LossScale())
        self._peers = Peers(run, self._verdicts)
        self._own_scaler = run.shared(OwnScaler)
        self._stay_wide = (nn.Parameter,) if run.plan.casts_weights else ()  # for their master copies
        self._hooks = GradientHooks()
        self._functions: UserFunctions | None = None  # those of the pass that is running
        self._lock = threading.RLock()
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that the scale belongs to
        self._newcomers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # called since the last backward pass
        self._trained_before = False
        self._on_the_way: OnTheWay | None = None  # during a pass whose scale is still a guess
        run.events.model.listen(self._new_model)
        run.events.cured.listen(self._cured)

    def install(self, stack: ExitStack) -> None:
        self._peers.install_patches(stack)
        self._hooks.install_patches(stack)
        if self.run.plan.request.heal and not self.run.plan.casts_weights:
            self.run.shared(TorchFunc).install_patches(stack)

    def current(self) -> LossScale:
        self._verdicts.read()
        return self._verdicts.scale

    def load(self, scale: LossScale) -> None:
        if self._verdicts.scale.dynamic:
            self._verdicts.scale, self._may_inherit = scale, False

    def restore(self) -> None:
        """Each model takes the scale with it to its next run."""
        scale = self.current()
        for module in list(self._trained) if scale.dynamic and scale.known else ():
            if carried_by(module).scale is not scale:
                carry(module, replace(carried_by(module), scale=scale))

    def must_skip(self, optimizer: Optimizer) -> bool:
        return self._own_scaler.must_skip(optimizer) or self._verdicts.host_must_skip(optimizer)

    def worth_repeating(self, optimizer: Optimizer) -> bool:
        return self._verdicts.host_must_skip(optimizer) and self._verdicts.backed_off

    def backward(self, call: BackwardCall, engine: Engine) -> Any:
        verdicts, observed = self._verdicts, {dtype for _, dtype in self.run.observed}
        if self._own_scaler.active or ("bfloat16" in observed and "float16" not in observed):
            return call.run(engine)
        with self._lock:
            graph = walk(call.roots())
            if self._newcomers:
                self._choose_scale(graph)
            try:
                with self._peers.during(call, graph):
                    calibrate(self.run, verdicts.scale, self._hooks, call, graph, engine, self._peers.alone)
                    verdicts.begin_pass(call.accumulate_grad)
                    return (self._accumulate if call.accumulate_grad else self._grad)(call, graph, engine)
            finally:
                self.run.loss_scale = verdicts.scale.value

    def join(self, call: BackwardCall) -> None:
        """A pass inside a pass, as in a re-entrant checkpoint: its seeds are scaled, its leaves are new."""
        if self._hooks.gradients is None:
            return
        graph = walk(call.roots())
        self._hooks.cover(graph)
        if self._on_the_way is not None:
            self._on_the_way.cover(graph)
        receivers = self._peers.receivers(graph.leaves) if call.accumulate_grad else []
        if self._functions is not None:
            self._functions.cover(graph)
            receivers = self._functions.join(call, receivers)
        self._hooks.gradients.add_nested(receivers)

    def _accumulate(self, call: BackwardCall, graph: Graph, engine: Engine) -> Any:
        """`backward()`, which adds to each leaf's `.grad`."""
        verdicts = self._verdicts
        may_be_late = verdicts.may_be_late() and self._peers.alone and not call.create_graph
        if not may_be_late:
            verdicts.read()
        named = [each for each in call.inputs if isinstance(each, Tensor)] if call.inputs else None
        receivers = named or self._peers.receivers(graph.leaves)
        gradients = ScaledGradients(verdicts.scale_in_use(), call.create_graph, self._stay_wide)
        with self._measuring(graph) if not verdicts.scale.known else nullcontext() as on_the_way:
            result, flag, postponed = self._scaled_pass(call, graph, engine, gradients, receivers)
        if may_be_late and not postponed and flag is not None and flag.device.type == self.run.plan.device:
            verdicts.leave_on_device(flag, gradients, call.outputs)
        else:
            self._judge_now(call, gradients, self._peers.any_overflow(bool(flag)), on_the_way)
        if verdicts.spoiled:
            verdicts.spoiled.after_pass()
        for hook in postponed:
            hook()
        return result

    @contextmanager
    def _measuring(self, graph: Graph) -> Iterator[OnTheWay]:
        with OnTheWay(self.run) as self._on_the_way:
            self._on_the_way.callback(setattr, self, "_on_the_way", None)
            self._on_the_way.cover(graph)
            yield self._on_the_way

    def _judge_now(
        self, call: BackwardCall, gradients: ScaledGradients, overflowed: bool, on_the_way: OnTheWay | None
    ) -> None:
        used, scale = float(gradients.scale), self._verdicts.scale
        if overflowed:
            gradients.zero()
            has_broken_loss = self._peers.largest(float(not all_finite(call.outputs)))
            self._verdicts.overflowed(used, gradients.tensors, not has_broken_loss)
        elif on_the_way is None:
            scale.succeeded(used)
        else:
            peak = on_the_way.largest_with(largest(tensor.grad for tensor in gradients.tensors) * used)
            scale.succeeded(used, self._peers.largest(peak if math.isfinite(peak) else 0.0))

    def _grad(self, call: BackwardCall, graph: Graph, engine: Engine) -> Any:
        """`autograd.grad`. A gradient penalty may call it in some processes only, so a shared scale must not move."""
        scale, alone = self._verdicts.scale, self._peers.alone
        used = scale.value
        while True:
            gradients = ScaledGradients(used, call.create_graph, self._stay_wide)
            results, flag, _ = self._scaled_pass(call, graph, engine, gradients, [])
            flags = [not_finite(each) for each in results if each is not None]
            if not any_of(flags if flag is None else [flag, *flags]):
                break
            is_scales_fault = all_finite(call.outputs)
            if is_scales_fault and scale.dynamic and used > MIN_SCALE and call.retain_graph:
                used /= 4
                continue
            if not call.create_graph:  # otherwise the infinity reaches the next pass, which is skipped
                inputs = [each for each in call.inputs if isinstance(each, Tensor)]
                self._verdicts.overflowed(used, inputs, is_scales_fault and alone)
                return tuple(None if each is None else torch.zeros_like(each) for each in results)
            break
        if alone and used < scale.value:
            scale.overflowed(used * 2)
        elif alone and not call.create_graph:
            scale.succeeded(used, None if scale.known else largest(results))
        with torch.set_grad_enabled(call.create_graph):
            return tuple(None if each is None else times(each, 1 / used) for each in results)

    def _scaled_pass(
        self,
        call: BackwardCall,
        graph: Graph,
        engine: Engine,
        gradients: ScaledGradients,
        receivers: list[Tensor],
    ) -> tuple[Any, Tensor | None, list[Callable[[], None]]]:
        """Returns the engine's result, the pass's flag, and the hooks that had to wait for true gradients."""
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

    def _new_model(self, module: nn.Module, model: Model) -> None:
        if model.has_weights:
            self._newcomers.add(module)

    def _cured(self) -> None:
        """The fault may have driven the scale far down. One that processes share cannot move for one of them."""
        if (
            self._verdicts.scale.dynamic
            and self._trained_before
            and self._verdicts.scale.value < LossScale.value
            and not has_group()
        ):
            self._start_afresh()

    def _start_afresh(self) -> None:
        self._verdicts.scale = replace(
            self._verdicts.scale, value=LossScale.value, known=False, clean_passes=0, checked=set()
        )

    def _choose_scale(self, graph: Graph) -> None:
        """A model goes on from the scale of its last run. The next model of a sweep starts afresh."""
        newcomers, self._newcomers = list(self._newcomers), weakref.WeakSet()
        verdicts = self._verdicts
        if verdicts.scale.dynamic and self._trained_before and self._is_next_in_a_sweep(newcomers, graph):
            self.restore()
            self._trained.clear()
            self._start_afresh()
            self._may_inherit = True
        if self._may_inherit:
            self._may_inherit = False
            if inherited := next(filter(None, (carried_by(each).scale for each in newcomers)), None):
                verdicts.scale = replace(inherited, checked=set())
        self._trained.update(newcomers)
        self._trained_before = True

    def _is_next_in_a_sweep(self, newcomers: list[nn.Module], graph: Graph) -> bool:
        """Not a GAN's second model, which comes in the first step, nor a new head on a backbone in training."""
        if self.run.steps < 2 or has_group():
            return False
        weights = {id(weight) for module in newcomers for weight in module.parameters()}
        return all(id(leaf) in weights for leaf in graph.leaves if isinstance(leaf, nn.Parameter))
