"""The ops of a watched module that would make an fp32 copy of large logits, or overwrite borrowed ones."""

import torch
from torch import Tensor

from amp_nb.core.events import Args, Kwargs
from amp_nb.core.logits.chunked import chunked_cross_entropy
from amp_nb.core.logits.deferred import can_defer, deferred_float
from amp_nb.core.logits.loans import has_many_classes, recall_loans
from amp_nb.precision.rule.frames import Frame, Function, Origin
from amp_nb.precision.rule.table import Op
from amp_nb.precision.widening import operands_of
from amp_nb.state.containers import HALVES

COPYING_OPS = frozenset({"float", "to", "cross_entropy"})


def before_write(frame: Frame, args: Args, kwargs: Kwargs) -> None:
    frame.stays_watched |= recall_loans(operands_of(args, kwargs))


def without_copy(frame: Frame, op: Op, function: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """The op's result; or None if it is to run as any other."""
    if not (frame.treatment.has_rule and args and has_many_classes(args[0])):
        return None
    if function is torch.nn.functional.cross_entropy:
        loss = chunked_cross_entropy(*args, **kwargs)
        if loss is not None and args[0].dtype in HALVES:
            frame.reasons[op.name] = None
        return loss
    asked = (torch.float32,) if op.name == "float" and not kwargs else (*args[1:], *kwargs.values())
    if args[0].dtype not in HALVES or len(asked) != 1 or asked[0] is not torch.float32:
        return None
    frame.stays_watched = True  # also if these logits are small, as the next batch's may not be
    if not can_defer(args[0], type(frame.module)):
        return None
    frame.set_origin(result := deferred_float(args[0], type(frame.module)), Origin.ACTIVATION)
    return result
