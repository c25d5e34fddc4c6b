"""Sends calls of nn.Linear to the float8 product for the length of a run, and reports which layers took it."""

import re
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from amp_nb.compat.autograd import under_torch_func
from amp_nb.compat.compiler import is_compiled, is_tracing, transparent
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Context, Part
from amp_nb.precision.fp8 import rules
from amp_nb.precision.fp8.product import float8_product
from amp_nb.spec.advice import choices
from amp_nb.state.models import Model, named_modules

MAX_LAYERS = 10_000  # a loop may build a new model in each step
MAX_NAMED = 3
NOT_CALLED = "it was not called, or its parent uses the weight directly"
OWN_FORWARD = "it has a forward of its own"
TRANSFORMED = "it ran under torch.func or a tracer, which torchao does not support"

_FORWARD: Patch["Fp8Linears"] = Patch(nn.Linear, "forward")


@_FORWARD.stand_in
@transparent
def forward(self: nn.Linear, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    part = _FORWARD.owner
    if part is not None and not args and not kwargs and part.takes(self, input):
        return part.product(self, input)
    return _FORWARD.original(self, input, *args, **kwargs)


@dataclass
class _Record:
    name: str
    left_out: str | None  # why it has not run in fp8; None once it has
    watched: bool = False  # False for a layer that ran only in compiled code, which records nothing


class Fp8Linears(Part):
    patches = (_FORWARD,)

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._device, self._previews = run.plan.device, run.plan.emulate
        self.product = float8_product(emulate=self._previews)
        self._records: list[_Record] = []
        self._of_layer: weakref.WeakKeyDictionary[nn.Linear, _Record] = weakref.WeakKeyDictionary()
        run.events.model.listen(self._list_layers)

    def takes(self, layer: nn.Linear, batch: Tensor) -> bool:
        reason = self._against(layer) or rules.against_call(batch, self._device)
        if not is_dynamo_compiling():
            if under_torch_func() or is_tracing():
                reason = reason or TRANSFORMED
            if not self.run.own_work:
                self._note(layer, reason)
        return reason is None

    def _against(self, layer: nn.Linear) -> str | None:
        return rules.against_layer(layer, self._device, self._previews)

    def _add(self, layer: nn.Linear, name: str, left_out: str | None) -> None:
        if layer not in self._of_layer and len(self._records) < MAX_LAYERS:
            self._records.append(self._of_layer.setdefault(layer, _Record(name, left_out)))

    def _note(self, layer: nn.Linear, reason: str | None) -> None:
        self._add(layer, type(layer).__name__, reason)  # one that no model lists among its modules
        record = self._of_layer.get(layer)
        if record and (record.left_out or not record.watched):
            record.left_out, record.watched = reason, True

    def _list_layers(self, module: nn.Module, model: Model) -> None:
        if not model.has_weights:
            return
        place = self.run.models.place(module)
        compiled = {id(inner) for each in module.modules() if is_compiled(each) for inner in each.modules()}
        for path, layer in named_modules(module, place.path):
            if isinstance(layer, nn.Linear):
                name = f"{place.variable}.{path}".rstrip(".")
                self._add(layer, name, self._forecast(layer, id(layer) in compiled))

    def _forecast(self, layer: nn.Linear, is_in_compiled_code: bool) -> str | None:
        """What stands for a layer until a call of it is seen."""
        if type(layer).forward is not nn.Linear.forward:
            return OWN_FORWARD
        # nn.MultiheadAttention never calls its out_proj.
        is_called = (
            is_in_compiled_code and type(layer) is not nn.modules.linear.NonDynamicallyQuantizableLinear
        )
        return self._against(layer) if is_called else NOT_CALLED

    def conclude(self, error: BaseException | None) -> None:
        run = self.run
        ran = [record.name for record in self._records if not record.left_out]
        left_out = {record.name: record.left_out for record in self._records if record.left_out}
        run.details["fp8"] = {"layers": ran, "left_out": left_out}
        if ran:
            unwatched = any(not (record.left_out or record.watched) for record in self._records)
            aside = " (judged by their sizes, as compiled code cannot be watched)" if unwatched else ""
            run.facts["fp8"] = f"{len(ran)} of {len(self._records)} Linear layers{aside}: {_some_of(ran)}"
        by_reason: dict[str, list[str]] = {}
        for name, reason in left_out.items():
            by_reason.setdefault(reason, []).append(name)
        run.facts.pop("not fp8", None)
        if by_reason:
            run.facts["not fp8"] = "; ".join(f"{_some_of(names)}: {why}" for why, names in by_reason.items())
        self._advise(bool(ran), error)

    def _advise(self, ran: bool, error: BaseException | None) -> None:
        plan, findings = self.run.plan, self.run.findings
        instead = choices(plan.runtime, plan.policy.compute)
        if re.search(r"Float8\w*Tensor", str(error)):
            findings.warn(
                "error-hint",
                "An op met one of torchao's float8 tensors, as when a gradient is differentiated again "
                f"(create_graph=True), which torchao does not support. Use {instead} for this cell.",
            )
        findings.withdraw("fp8-unused")
        if not ran and error is None:
            why = (
                "The summary says why each Linear did not"
                if self._records
                else "It applies only to nn.Linear"
            )
            findings.warn("fp8-unused", f"No layer ran in fp8. {why}. Use {instead} for this cell.")
        is_eager = not plan.request.compile and all(r.watched for r in self._records if not r.left_out)
        if ran and is_eager and not self._previews:
            findings.note(
                "fp8-uncompiled",
                "Uncompiled, fp8 spends separate kernels on scaling and casting, and is usually slower than "
                "16 bits. Add --compile.",
            )

    def revise(self, fields: dict[str, Any]) -> None:
        if any(not record.left_out for record in self._records):
            fields["precision"], fields["emulated"] = "fp8", self._previews
        elif fields.get("precision") == "fp8":
            fields["precision"] = self.run.plan.policy.compute


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more
