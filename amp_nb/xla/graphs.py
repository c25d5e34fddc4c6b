"""Keeps the HLO of one step, with each forward op named after its module."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.backends.xla import torch_xla_api
from amp_nb.compat.autograd import BackwardCall, in_backward, under_torch_func, walk
from amp_nb.compat.compiler import unwrapped
from amp_nb.core.context import Context, Part, Proceed
from amp_nb.core.events import Args, Kwargs, Phase
from amp_nb.core.patterns import matching_modules
from amp_nb.state.containers import tensors_in
from amp_nb.state.models import named_modules
from amp_nb.xla import hlo_text
from amp_nb.xla.step_marks import Boundary, StepMarks

SAMPLED_PASSES = 2  # the first step also builds the optimizer's state
MAX_SAMPLED_CALLS = 64
# torch_xla traces these as batch norm, whose autocast rule they do not share.
_TRACED_AS_BATCH_NORM = (nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class Graphs(Part):
    def __init__(self, run: Context, marks: StepMarks) -> None:
        super().__init__(run)
        self._text: str | None = None
        self._rank = (False, 0)  # whether the kept graph trains, and its matrix products
        self._summarised: str | None = None
        self._passes = 0
        self._calls = {False: 0, True: 0}  # by whether they may train
        self._sampling = False
        self._names: dict[int, str] = {}
        self._modules: dict[str, type] = {}
        self._kept: set[str] = set()  # by --keep-fp32
        self._losses: list[Tensor] = []
        marks.boundary.listen(self._boundary)
        run.events.forward.listen(self._forward)
        run.events.forward_done.listen(self._forward_done, Phase.DIAGNOSE)

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        run = self.run
        trains = torch.is_grad_enabled() and module.training
        if self._passes >= SAMPLED_PASSES:
            self._sampling = False
            run.events.forward.discard(self._forward)
            run.events.forward_done.discard(self._forward_done)
        elif self._calls[trains] < (MAX_SAMPLED_CALLS if trains else SAMPLED_PASSES):
            self._calls[trains] += 1
            place = run.models.place(module)
            for path, each in named_modules(module, place.path):
                name = re.sub(r"[^\w.]", "_", f"{place.variable}.{path}".rstrip("."), flags=re.ASCII)
                self._names[id(each)], self._modules[name] = name, type(unwrapped(each))
            for _, kept in matching_modules(run, module):
                self._kept.update(self._names[id(each)] for each in kept.modules() if id(each) in self._names)
            run.events.disturbed()
            run.around_every_module.add(self._name_ops)

    def _name_ops(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        name = self._names.get(id(module))
        if name is None or in_backward() or self.run.own_work:
            return proceed(module, args, kwargs)
        with torch_xla_api.named_ops(name):
            return proceed(module, args, kwargs)

    def _forward_done(self, module: nn.Module, output: object) -> None:
        if self._names:
            self._names.clear()
            self.run.around_every_module.discard(self._name_ops)
            if not self._rank[0] and sum(self._calls.values()) <= SAMPLED_PASSES and not under_torch_func():
                self._offer(self._graph_at(output), trains=False)

    def _boundary(self, kind: Boundary, value: object) -> None:
        if kind == "backward":
            self._passes += 1
            self._sampling = self._passes <= SAMPLED_PASSES
        if self._sampling and kind != "evaluation":
            self._offer(self._graph_at(value), trains=True)
            self.run.events.disturbed()
        if kind == "update":
            self._sampling, self._losses = False, []

    def _graph_at(self, value: object) -> str:
        """The open graph at one of the boundaries that `StepMarks` announces."""
        with self.run.working():
            results = torch_xla_api.pending(self._results(value))
            return torch_xla_api.hlo(results) if results else ""

    def _results(self, value: object) -> list[Tensor]:
        if isinstance(value, BackwardCall):
            outputs = list(tensors_in(list(value.outputs)))
            self._losses = [output.detach() for output in outputs] if self._sampling else []
            leaves = walk(value.roots()).leaves
            return [*outputs, *(leaf.grad for leaf in leaves if leaf.grad is not None)]
        if not isinstance(value, torch.optim.Optimizer):
            return list(tensors_in(value))
        weights = [weight for group in value.param_groups for weight in group["params"]]
        return [*self._losses, *weights, *tensors_in(list(value.state.values()))]

    def _offer(self, text: str, trains: bool) -> None:
        # After accumulation, the update's graph has no products, and the backward pass says more.
        rank = trains, hlo_text.count_products(text)
        if text and rank >= self._rank:
            self._text, self._rank = text, rank

    def restore(self) -> None:
        self._names.clear()
        self._losses = []
        self.run.around_every_module.discard(self._name_ops)

    def conclude(self, error: BaseException | None) -> None:
        if self._text is None or self._text is self._summarised:
            return
        summary = hlo_text.summarise(self._text, self._modules)
        order = {name: position for position, name in enumerate(self._modules)}
        summary["forward"].sort(key=lambda row: order[row["module"]])
        for row in summary["forward"]:
            kind = self._modules[row["module"]]
            row["type"] = kind.__name__
            if row["module"] in self._kept:
                row["rule"] = "kept"
            elif row["op"] == "native_batch_norm" and issubclass(kind, _TRACED_AS_BATCH_NORM):
                row["rule"] = None
        self.run.details["hlo"] = {**summary, "trains": self._rank[0], "autocast": self.run.plan.autocast}
        self._summarised = self._text

    def report(self) -> dict[str, Any]:
        return {"hlo": self._text}
