"""Finds the user's lines that make Python wait for the device, among the ops of the sampled step."""

import linecache
import sys
from collections import Counter
from types import FrameType
from typing import Any

import torch

from amp_nb.compat.autograd import in_backward
from amp_nb.core.backward import Backward
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Args, Kwargs, Phase, StepKind
from amp_nb.state.sources import PACKAGE, is_users_file

MAX_LINES = 20
_READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"}


def _reason(name: str, args: Args) -> str | None:
    """Why this op has to wait for the device that holds its first argument."""
    if name in _READS:
        return "reads a value"
    if name in _SIZED_BY_VALUES or (name == "index" and any(_is_mask(each) for each in args[1])):
        return "makes a tensor whose size depends on values"
    return None


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype is torch.bool


def _users_frame() -> FrameType | None:
    """The innermost line of the user's own; None if it was amp_nb that called the op."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    frame = frame and frame.f_back
    while frame is not None and not is_users_file(frame.f_code.co_filename):
        # A frame that only passes the user's call on hides itself from tracebacks. So does the loss scaler's.
        code = frame.f_code
        passes_on = "__tracebackhide__" in code.co_varnames and code is not Backward.backward.__code__
        if code.co_filename.startswith(PACKAGE) and not passes_on and code.co_name != "__torch_function__":
            return None
        frame = frame.f_back
    return frame


class DeviceWaits(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._seen: Counter[tuple[str, int, str, str]] = Counter()  # by file, line, function and reason
        self._ops = 0
        run.events.op.listen(self._op)
        run.events.step.listen(self._step, Phase.SAMPLE)

    def _op(self, op: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        self._ops += 1
        name = op.overloadpacket.__name__
        source = args[1] if name == "copy_" else args[0] if args else None
        if not isinstance(source, torch.Tensor) or source.device.type != self.run.plan.device:
            return
        reason = _reason(name, args)
        if name in ("_to_copy", "copy_") and result.is_cpu and not source.is_cpu:
            blocks = not (kwargs.get("non_blocking") or (name == "copy_" and any(args[2:])))
            reason = "copies to the CPU" if blocks else None
        if reason and not in_backward() and (frame := _users_frame()):
            self._seen[frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, reason] += 1

    def _step(self, kind: StepKind, count: int) -> None:
        """The second step is the first whole one: the first has the cell's set-up in it."""
        if count == 1:
            self.run.details.pop("sampled_step", None)
        elif count == 2 and self._ops:
            waits = [self._described(*place, times) for place, times in list(self._seen.items())[:MAX_LINES]]
            self.run.details["sampled_step"] = {"ops": self._ops, "waits": waits}
        self._seen.clear()
        self._ops = 0
        if count >= 2 and kind == "update":
            self.run.events.step.discard(self._step)

    def _described(self, file: str, line: int, function: str, reason: str, times: int) -> dict[str, Any]:
        return {
            "line": line,
            "function": None if file == self.run.cell.filename or function == "<module>" else function,
            "source": linecache.getline(file, line).strip()[:200],
            "reason": reason,
            "times": times,
        }
