"""Where work runs: on which device, split over how many, and on which thread the backward pass."""

from contextlib import ExitStack

import torch
from torch import nn

from amp_nb.backends.xla import torch_xla_api
from amp_nb.compat.autograd import under_torch_func
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs
from amp_nb.state.containers import tensors_in
from amp_nb.state.models import Model


class Placement(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._index = run.plan.runtime.device_index
        self._stack = ExitStack()
        self._devices = run.plan.request.nproc
        self._sharded = False
        self._backward_works = torch_xla_api.backward_works()  # a trial pass, which the run must not see
        if self._devices > 1:
            run.events.forward.listen(self._shard_batch)
        elif self._index is None and torch_xla_api.device_count() > 1:
            run.events.model.listen(self._follow_model)

    def install(self, stack: ExitStack) -> None:
        self._stack = stack
        self._use_device()
        if not self._backward_works:  # autograd has no thread for XLA, so it must use this one
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))

    def _use_device(self) -> None:
        """torch_xla.sync() launches only the default device's graph, so make the model's device the default."""
        if self._index is not None and self._index != (before := torch_xla_api.default_index()):
            self._stack.callback(torch_xla_api.set_default_index, before)
            torch_xla_api.set_default_index(self._index)

    def _follow_model(self, module: nn.Module, model: Model) -> None:
        weight = next(module.parameters(), None)
        if self._index is None and weight is not None and torch_xla_api.is_xla(weight):
            self._index = weight.device.index
            self._use_device()

    def _shard_batch(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """The compiler carries the split on to labels and activations, and sums the gradients."""
        inputs = [
            tensor for tensor in tensors_in((args, kwargs)) if torch_xla_api.is_xla(tensor) and tensor.ndim
        ]
        if not inputs or len(inputs[0]) < self._devices or under_torch_func():
            return
        for tensor in inputs:
            # A tensor that requires grad is another model's output, and is split already.
            if len(tensor) == len(inputs[0]) and not tensor.requires_grad:
                torch_xla_api.shard_rows(tensor)
                self._sharded = True

    def conclude(self, error: BaseException | None) -> None:
        if self._devices == 1:
            return
        self.run.findings.withdraw("xla-not-sharded")
        if self._sharded:
            self.run.facts["SPMD"] = f"each batch split over {self._devices} devices"
        elif error is None and self.run.steps:
            self.run.findings.warn(
                "xla-not-sharded",
                f"No batch was split, so all {self._devices} devices did the same work. Pass the model a "
                f"tensor on amp_nb.device() whose first dimension is the batch, of {self._devices} or more.",
            )
