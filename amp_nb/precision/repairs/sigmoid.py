"""Sigmoid followed by BCELoss. CUDA's autocast refuses the loss; elsewhere the sigmoid rounds to 1."""

from typing import Any

import torch

from amp_nb.compat import dispatch
from amp_nb.compat.compiler import is_compiling
from amp_nb.compat.dispatch import Args, Keys, Kwargs, Op
from amp_nb.precision.repairs.dtypes import widened
from amp_nb.precision.repairs.logits import OutOfReach
from amp_nb.precision.repairs.state import current, report
from amp_nb.state.containers import HALVES

_REFUSING_DEVICES = ("cuda", "xpu")


def sigmoid(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    logits = args[0]
    if logits.dtype not in HALVES or logits.is_nested:
        return op.resume(keys, args, kwargs)
    if is_compiling():
        # A compiled graph hides its sigmoids from the loss, so this is the only chance.
        report(op.name, "compiled in fp32, in case BCELoss follows")
        return op.resume(keys, (logits.float(),), kwargs)
    memory = current().logits
    if memory.needs_fp32(logits) and not dispatch.may_be_recomputed():
        report(op.name, "ran in fp32 for BCELoss")
        return op.resume(keys, (logits.float(),), kwargs)
    result = op.resume(keys, args, kwargs)
    memory.remember(logits, result)
    return result


def binary_cross_entropy(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """Stands in for torch's own autocast kernel, which runs the loss in fp32 or refuses it."""
    probabilities, *rest = args
    if probabilities.device.type in _REFUSING_DEVICES:
        report(op.name, "ran in fp32, where autocast refuses it")
    with op.autocast_off():
        return op.resume(keys, widened((_unrounded(op, probabilities), *rest)), kwargs)


def _unrounded(op: Op, probabilities: torch.Tensor) -> torch.Tensor:
    try:
        exact = None if probabilities.dtype == torch.float64 else current().logits.recompute(probabilities)
    except OutOfReach:
        report(op.name, "got a 16-bit sigmoid's rounding at first; BCEWithLogitsLoss is always exact")
        return probabilities
    if exact is None:
        return probabilities
    report("sigmoid", "ran in fp32 for BCELoss")
    return exact
