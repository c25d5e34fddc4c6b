"""Finds the user's lines that make Python wait for the device."""

import linecache
import os
from types import FrameType
from typing import Any, NamedTuple

import torch

from amp_nb.compat.autograd import in_backward
from amp_nb.compat.stack import callers_of_op
from amp_nb.core.backward import Backward
from amp_nb.core.events import Args, Kwargs
from amp_nb.state.sources import is_users_file

_READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"}
_COPIES = {"_to_copy", "copy_"}
MAY_WAIT = {*_READS, *_SIZED_BY_VALUES, *_COPIES, "index"}
_MONITORS = os.path.dirname(__file__)


class Wait(NamedTuple):
    line: int
    function: str | None  # None at the top level of a cell
    source: str
    reason: str


def wait_in(name: str, args: Args, kwargs: Kwargs, result: Any, device: str) -> Wait | None:
    """For an op among MAY_WAIT that has just run."""
    reason = _reason(name, args, kwargs, result, device)
    if reason is None or in_backward() or (frame := _users_frame()) is None:
        return None
    code, line = frame.f_code, frame.f_lineno
    source = linecache.getline(code.co_filename, line).strip()[:200]
    return Wait(line, None if code.co_name.startswith("<") else code.co_name, source, reason)


def _reason(name: str, args: Args, kwargs: Kwargs, result: Any, device: str) -> str | None:
    source = args[name == "copy_"]
    if not isinstance(source, torch.Tensor):
        return None
    if name in _COPIES:
        if source.is_cpu == result.is_cpu or kwargs.get("non_blocking") or any(args[2:]):
            return None
        return "copies to the CPU" if result.is_cpu else "copies to the device without non_blocking=True"
    if source.device.type != device:
        return None
    if name == "index" and not any(each is not None and each.dtype is torch.bool for each in args[1]):
        return None
    return "reads a value" if name in _READS else "makes a tensor whose size depends on values"


def _users_frame() -> FrameType | None:
    """The innermost line of the user's own; None if a monitor or the loss scaler called the op."""
    for frame in callers_of_op():
        if is_users_file(frame.f_code.co_filename):
            return frame
        if frame.f_code.co_filename.startswith(_MONITORS) or frame.f_code is Backward.backward.__code__:
            break
    return None
