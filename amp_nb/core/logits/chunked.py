"""A cross-entropy that widens a few rows of the logits at a time, and keeps only the logits for backward."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from amp_nb.core.logits.loans import borrow, is_large, is_plain
from amp_nb.state.containers import HALVES

LEAST_CHUNKS = 32  # a chunk has up to three fp32 copies at once
MAX_CHUNK_VALUES = 2**23


def chunked_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **unknown: Any,
) -> Tensor | None:
    """The arguments are `F.cross_entropy`'s, and the loss is in fp32. None for a form that it does not cover."""
    if unknown or size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return None
    if not _has_usual_operands(input, target, weight) or type(label_smoothing) not in (int, float):
        return None
    logits, labels = input.movedim(1, -1).reshape(-1, input.shape[1]), target.reshape(-1)
    weight = None if weight is None else weight.float()
    losses = RowLosses.apply(logits, labels, weight, ignore_index, label_smoothing)
    if reduction == "mean":
        return losses.sum() / _weight_of_each_row(labels, weight, ignore_index).sum()
    return losses.sum() if reduction == "sum" else losses.view(target.shape)


def _has_usual_operands(logits: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    if not (is_large(logits, class_dimension=1) and is_plain(target) and target.dtype is torch.int64):
        return False
    # Logits in fp32 may be the user's own tensor, which they are free to overwrite before the backward pass.
    if not (logits.dtype in HALVES or (logits.dtype is torch.float32 and not logits.requires_grad)):
        return False
    if target.shape != (len(logits), *logits.shape[2:]) or target.device != logits.device:
        return False
    is_constant = weight is not None and is_plain(weight) and not weight.requires_grad
    return weight is None or (is_constant and weight.dtype in (torch.float32, *HALVES))


def _chunks(logits: Tensor) -> list[slice]:
    count, classes = logits.shape
    rows = max(min(count // LEAST_CHUNKS, MAX_CHUNK_VALUES // classes), 1)
    return [slice(start, start + rows) for start in range(0, count, rows)]


def _weight_of_each_row(labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counts = labels != ignore_index
    return counts if weight is None else weight[labels.where(counts, 0)] * counts


class RowLosses(torch.autograd.Function):
    """Its backward may run again, and can itself be differentiated."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
    ) -> Tensor:
        ctx.save_for_backward(logits, labels, weight)
        ctx.ignore_index, ctx.smoothing, ctx.own_copies = ignore_index, smoothing, None
        borrow(logits, partial(_take_own_copies, weakref.ref(ctx)))
        options: Any = {"ignore_index": ignore_index, "reduction": "none", "label_smoothing": smoothing}
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        for rows in _chunks(logits):
            losses[rows] = functional.cross_entropy(logits[rows].float(), labels[rows], weight, **options)
        return losses

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> Any:
        """A row's gradient is its softmax times the sum of its target, less that target."""
        logits, labels, weight = ctx.own_copies or ctx.saved_tensors
        counts, classes = labels != ctx.ignore_index, logits.shape[1]
        given, columns = given.where(counts, 0)[:, None], labels.where(counts, 0)[:, None]
        at_label = given * (1 - ctx.smoothing) * (1 if weight is None else weight[columns])
        at_each_class = given * (ctx.smoothing / classes)  # times that class's weight
        total = at_label + at_each_class * (classes if weight is None else weight.sum())
        gradient = given.new_empty(logits.shape, dtype=logits.dtype)
        for rows in _chunks(logits):
            part = logits[rows].float().softmax(1) * total[rows]
            if ctx.smoothing:
                part -= at_each_class[rows] * (1 if weight is None else weight)
            gradient[rows] = part.scatter_add_(1, columns[rows], -at_label[rows])
        return gradient, None, None, None, None


def _take_own_copies(node: "weakref.ref[Any]") -> None:
    if (ctx := node()) is not None and ctx.needs_input_grad[0]:
        with torch.enable_grad():
            try:
                saved = ctx.saved_tensors
            except RuntimeError:  # its backward pass is over
                return
            ctx.own_copies = [None if each is None else each.clone() for each in saved]
