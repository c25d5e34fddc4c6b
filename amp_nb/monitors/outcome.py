"""Compares what really ran with the plan, and says so when they differ."""

import weakref
from typing import Any

import torch

from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.frameworks import Frameworks
from amp_nb.precision.weights.ledger import Ledger
from amp_nb.spec.advice import may_name, wider_range
from amp_nb.spec.policy import DTYPES
from amp_nb.state.containers import tensors_in
from amp_nb.state.models import Model

CODES = ("nothing-cast", "own-autocast", "weights-not-converted", "backward-outside", "gradients-zeroed")


class Outcome(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._built_graph = False
        self._failed, self._ledger = False, run.shared(Ledger)
        self._on_cpu: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # as their first call began
        events = run.events
        if run.plan.device != "cpu":
            events.model.listen(self._new_model)
        events.forward.listen(self._forward)

    def _new_model(self, module: torch.nn.Module, model: Model) -> None:
        if model.has_weights and all(weight.is_cpu for weight in module.parameters()):
            self._on_cpu.add(module)
            self.run.events.forward_done.listen(self._check_placement)

    def _check_placement(self, module: torch.nn.Module, output: object) -> None:
        """After the call, since an offloaded model goes to the device only as it is called."""
        run = self.run
        if module not in self._on_cpu:
            return
        self._on_cpu.discard(module)
        run.events.forward_done.discard(self._check_placement)
        if all(each.is_cpu for each in (*module.parameters(), *tensors_in(output))):
            run.events.model.discard(self._new_model)
            run.findings.warn(
                "model-on-cpu",
                f"{run.models.place(module).variable} is on the CPU while the {run.plan.runtime.device_name} sits "
                "idle, so it is not cast. Move the model and its batches with .to(amp_nb.device()), or add "
                "--device cpu.",
            )

    def _forward(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> None:
        if torch.is_grad_enabled() and module.training:
            self._built_graph = True
            self.run.events.forward.discard(self._forward)

    def _what_ran(self) -> tuple[str, str]:
        plan, observed = self.run.plan, self.run.observed
        devices = {device for device, _ in observed} - {"meta"}
        device = plan.device if plan.device in devices or not devices else min(devices)
        dtypes = {dtype for where, dtype in observed if where == device}
        as_planned = self._ledger.has_converted or not plan.casts_weights or plan.dtype == "float64"
        if not dtypes or (plan.dtype in dtypes and plan.dtype != "float32" and as_planned):
            return plan.precision, device
        ran = next((name for name in ("bf16", "fp16", "fp32", "fp64") if DTYPES[name] in dtypes), None)
        if ran is None or (
            plan.autocast and as_planned and device == plan.device and self._was_in_force(ran)
        ):
            return plan.precision, device
        return ran, device

    def _was_in_force(self, seen: str) -> bool:
        """Whether the plan's precision applied, although only `seen` was seen."""
        if seen == "fp32":  # with no call of a model, the rule for code outside one has left nothing to lower
            is_all_outside = not self.run.models.with_weights() and self.run.plan.request.scope == "auto"
            return is_all_outside or self._is_cured()
        # An embedding returns its weights' dtype, and the first call failed before it reached a product.
        return self._failed and not self.run.steps and self._has_weights_in(seen)

    def _is_cured(self) -> bool:
        """A cure that an option can pin is one that puts a module in fp32."""
        return any(cure.option for cure in self.run.cures)

    def conclude(self, error: BaseException | None) -> None:
        for code in CODES:
            self.run.findings.withdraw(code)
        self._failed = error is not None
        for module in list(self._on_cpu):  # its call raised
            self._check_placement(module, None)
        self._judge_precision()
        if self._built_graph and not self.run.events.backward.has_happened and error is None:
            self._say_no_backward_ran()
        if self.run.events.overflow.has_happened and not self.run.events.update.has_happened:
            wider = wider_range(self.run.plan.runtime)
            cure = "run the cell again, now that it is cured" if self._is_cured() else f"use {wider}"
            self.run.findings.note(
                "gradients-zeroed",
                "A backward pass overflowed, and gave zeros instead of its gradients. An update made from "
                f"them does nothing. If you read the gradients themselves, {cure}.",
            )

    def _judge_precision(self) -> None:
        run, plan = self.run, self.run.plan
        precision, _ = self._what_ran()
        unconverted = plan.casts_weights and not (self._ledger.has_converted or plan.request.keep_fp32)
        is_unexplained = not (self._failed or self._is_cured())
        if unconverted and precision != plan.precision:
            run.findings.warn(
                "weights-not-converted",
                f"{precision} ran instead of {plan.precision}, which converts a model when it is called as "
                "model(x) through nn.Module. Convert this one and its data yourself, with .to(dtype).",
            )
        elif precision in ("bf16", "fp16") and precision != plan.precision:
            self._say_the_cell_chose(precision)
        elif plan.autocast and is_unexplained and not any(dtype == plan.dtype for _, dtype in run.observed):
            self._say_nothing_was_cast()

    def _say_the_cell_chose(self, precision: str) -> None:
        run, plan = self.run, self.run.plan
        if setting := run.shared(Frameworks).setting:
            cause, cure = f"of {setting}", "Switch that setting off to let amp_nb choose"
        elif not plan.autocast and self._has_weights_in(precision):
            cause, cure = f"the model's weights are {precision}", "For fp32, call .float() on the model"
        else:
            cause, cure = "the cell has its own torch.autocast", "Remove that to let amp_nb choose"
        message = f"{precision} ran instead of {plan.precision}, because {cause}."
        is_slow = not may_name(plan.runtime, precision)
        if is_slow:
            message += f" {plan.runtime.device_name} only emulates {precision}, which is slow."
        say = run.findings.warn if is_slow or (setting and plan.autocast) else run.findings.note
        say("own-autocast", f"{message} {cure}.")

    def _has_weights_in(self, precision: str) -> bool:
        dtype = getattr(torch, DTYPES[precision])
        return any(x.dtype is dtype for model in self.run.models.with_weights() for x in model.parameters())

    def _say_no_backward_ran(self) -> None:
        plan, findings = self.run.plan, self.run.findings
        if plan.casts_weights or self._ledger.has_converted:
            findings.warn(
                "backward-outside",
                "No backward pass ran here, and a later one may fail, as the weights have their dtype back. "
                "Keep backward() in the same cell or block, or evaluate under torch.no_grad().",
            )
        elif plan.loss_scale != "off":
            findings.note(
                "backward-outside",
                "No backward pass ran here, and one that runs later gets no loss scaling. "
                "If this code trains, keep backward() and step() in the same cell or block.",
            )

    def _say_nothing_was_cast(self) -> None:
        plan, findings = self.run.plan, self.run.findings
        is_matched = all(each.code != "keep-fp32-unmatched" for each in findings)
        if plan.request.keep_fp32 and self.run.observed and is_matched:
            findings.note(
                "nothing-cast",
                f"--keep-fp32 covers every matrix product, so nothing ran in {plan.precision}. To gain speed, "
                "move the sensitive lines into a module of their own and name only that.",
            )
        else:
            findings.warn("nothing-cast", f"Nothing was seen to run in {plan.precision}. {self._why_not()}")

    def _why_not(self) -> str:
        plan, observed = self.run.plan, self.run.observed
        elsewhere = {device for device, _ in observed} - {plan.device, "meta"}
        if elsewhere:
            return f"Autocast was on for {plan.device} only. Add --device {min(elsewhere)}, or move the work."
        if any(dtype == "float64" for _, dtype in observed):
            return "Autocast leaves float64 alone. Convert the model and its data with .float()."
        if plan.request.scope == "auto" and not self.run.models.with_weights() and observed:
            return (
                "No call of a model reached nn.Module.__call__, and products beside a model stay in fp32. "
                "Add --scope cell to cast them too, and check the results with %%amp compare."
            )
        if observed and self.run.steps:
            return "Its layers have no 16-bit kernel here, or the cell switches autocast off. See %amp ops."
        if plan.request.scope == "model":
            return "--scope model casts only inside modules. Use --scope cell to cast the whole cell."
        return (
            "Autocast lowers only matrix products and convolutions, and only while this cell runs. "
            "Use it on the cell that runs the training loop, not the one that defines it."
        )

    def frame(self) -> dict[str, object]:
        precision, device = self._what_ran()
        plan = self.run.plan
        name = plan.runtime.device_name if device == plan.device else device.upper()
        emulated = plan.emulate and precision == plan.precision
        return {"precision": precision, "device": device, "device_name": name, "emulated": emulated}

    def revise(self, fields: dict[str, Any]) -> None:
        """Where the rule left nothing to lower, the precision was in force all the same, and its row says why."""
        plan = self.run.plan
        if fields.get("protected") and fields["device"] == plan.device:
            self.run.findings.withdraw("nothing-cast")
            if fields["precision"] == "fp32" and plan.autocast:
                fields["precision"] = plan.policy.compute
