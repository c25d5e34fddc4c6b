"""--fused: one kernel for the whole step of Adam, AdamW and SGD."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.state.optimizer_state import match_state, weights_of

FUSABLE = (Adam, AdamW, SGD)
_DEVICES = ("cpu", "cuda", "mps", "xpu")


def _obstacle(optimizer: Optimizer, has_master: bool) -> str | None:
    if type(optimizer) not in FUSABLE:
        return "only Adam, AdamW and SGD have a fused step"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    for weight in weights_of(optimizer):
        gradient = weight.grad
        if weight.device.type not in _DEVICES:
            return f"there is no fused step on {weight.device.type}"
        if weight.dtype not in (torch.float32, torch.float64) and not has_master:
            return "its weights are not fp32"
        if gradient is not None and gradient.layout is not torch.strided:
            return "it has sparse gradients"
        if gradient is not None and _strides(gradient) != _strides(weight):
            return "its gradients and weights differ in layout"
    return None


def _strides(tensor: Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _move_counters(optimizer: Optimizer, groups: list[dict[str, Any]], to_weights: bool) -> None:
    """A fused step counts on the weights' device, and an ordinary one on the host."""
    for group in groups:
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if isinstance(state.get("step"), Tensor) and not group.get("capturable"):
                state["step"] = state["step"].to(weight.device if to_weights else "cpu")


class Fused(Part):
    """Changes a group only during its step, so that a state_dict saved in the cell is the user's own."""

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._groups: dict[int, tuple[Optimizer, list[dict[str, Any]]]] = {}
        self._switched: list[tuple[dict[str, Any], Any, Any]] = []
        run.events.update.listen(self._update)
        run.events.update_done.listen(self._switch_back, Phase.PREPARE)

    def _groups_to_fuse(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        obstacle = _obstacle(optimizer, self.run.plan.policy.has_master)
        if obstacle:
            name = type(optimizer).__name__
            self.run.findings.note(
                "fused-unsuited", f"{name} runs unfused, as {obstacle}. Leave out --fused.", name
            )
            return []
        groups = [group for group in optimizer.param_groups if not group.get("fused")]
        match_state(optimizer, weights_of(optimizer), dtype=False)
        _move_counters(optimizer, groups, to_weights=True)
        return groups

    def _update(self, optimizer: Optimizer) -> None:
        self._switch_back()
        known = self._groups.get(id(optimizer))
        # load_state_dict makes new groups, with their counters on the host again.
        if known is None or (known[1] and not any(known[1][0] is group for group in optimizer.param_groups)):
            known = self._groups[id(optimizer)] = optimizer, self._groups_to_fuse(optimizer)
        for group in known[1]:
            # Fused SGD needs momentum for all of a group's weights or for none.
            if group.get("momentum") and not all(weight in optimizer.state for weight in group["params"]):
                continue
            self._switched.append((group, group.get("fused"), group.get("foreach")))
            group["fused"], group["foreach"] = True, False

    def _switch_back(self, *_: Any) -> None:
        while self._switched:
            group, group["fused"], group["foreach"] = self._switched.pop()

    def restore(self) -> None:
        self._switch_back()
        while self._groups:
            _move_counters(*self._groups.popitem()[1], to_weights=False)

    def conclude(self, error: BaseException | None) -> None:
        if not self.run.events.update.has_happened and error is None:
            self.run.findings.note("option-unused", "--fused saw no optimizer step. Leave it out.", "fused")
