"""Recomputes a 16-bit sigmoid's result in fp32, once it turns out to be a loss's probabilities.

A gate and a classifier's last layer look the same when they run. So a sigmoid is left as it is, and only
its input is remembered for a while.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from amp_nb.compat.autograd import version
from amp_nb.compat.dispatch import has_values, result_shape, saved

# The newest input is always kept; older ones while they fit.
MAX_BYTES = 16 * 2**20
MAX_COUNT = 32
MAX_NODES = 64
_KEY = "amp_nb.logits"

_SAME_ORDER = {"ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
# How to repeat, on fp32 inputs, the op that made a node.
_REDO: dict[str, Any] = {
    "Cat": lambda node, *xs: torch.cat(xs, saved(node, "dim")),
    "Clamp": lambda node, x: x.clamp(saved(node, "min"), saved(node, "max")),
    "Index": lambda node, x: torch.ops.aten.index(x, saved(node, "indices")),
    "Permute": lambda node, x: x.permute(saved(node, "dims")),
    "Select": lambda node, x: x.select(saved(node, "dim"), saved(node, "index")),
    "Slice": lambda node, x: torch.ops.aten.slice(
        x, *(saved(node, name) for name in ("dim", "start", "end", "step"))
    ),
    "Stack": lambda node, *xs: torch.stack(xs, saved(node, "dim")),
    "T": lambda node, x: x.t(),
    "Transpose": lambda node, x: x.transpose(saved(node, "dim0"), saved(node, "dim1")),
}
_REDO.update(dict.fromkeys(_SAME_ORDER, lambda node, x: x.reshape(result_shape(node))))
# What comes before one of these is a hidden layer, not the probabilities.
_LAYERS = {"Sigmoid", "Softmax", "Tanh", "Addmm", "Mm", "Convolution"}


class OutOfReach(Exception):
    """These probabilities stay rounded. Later sigmoids run in fp32."""


@dataclass(eq=False)
class _Entry:
    logits: torch.Tensor | None
    version: int

    def usable(self) -> torch.Tensor | None:
        return self.logits if self.logits is not None and version(self.logits) == self.version else None


def _kind(node: Any) -> str:
    """View, for ViewBackward0. A custom Function's name has no number, and so matches no table."""
    name = node.name()
    return name.partition("Backward")[0] if name[-1].isdigit() else f"custom {name}"


class LogitMemory:
    """The inputs of one run's latest 16-bit sigmoids, and which sigmoids have proved to need fp32."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Callable[[], _Entry | None], int]] = deque()
        self._bytes = 0
        self._needed_shapes: set[tuple[int, ...]] = set()
        self._all_needed = False

    def needs_fp32(self, logits: torch.Tensor) -> bool:
        return self._all_needed or (bool(self._needed_shapes) and logits.shape[1:] in self._needed_shapes)

    def remember(self, logits: torch.Tensor, result: torch.Tensor) -> None:
        size = logits.numel() * 2
        node: Any = result.grad_fn
        if node is not None:
            # The node owns the entry: held from here, it would keep an abandoned graph alive.
            entry = node.metadata[_KEY] = _Entry(logits, version(logits))
            self._recent.append((weakref.ref(entry), size))
        elif has_values(logits):
            entry = _Entry(logits.detach(), version(logits))
            self._recent.append((lambda: entry, size))
        else:
            return
        self._bytes += size
        while len(self._recent) > MAX_COUNT or (len(self._recent) > 1 and self._bytes > MAX_BYTES):
            self._drop_oldest()

    def forget(self) -> None:
        while self._recent:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        try:
            find, size = self._recent.popleft()
        except IndexError:  # another thread was first
            return
        self._bytes -= size
        if entry := find():
            entry.logits = None

    def recompute(self, probabilities: torch.Tensor) -> torch.Tensor | None:
        """The same probabilities with no 16-bit rounding; None if they are not a 16-bit sigmoid's.

        Raises OutOfReach if they are, but went through an op that cannot be redone.
        """
        if not probabilities.requires_grad:
            return self._find_by_value(probabilities) if has_values(probabilities) else None
        node = probabilities.grad_fn
        if not _comes_from_16_bit_sigmoid(node):
            return None
        exact = None if probabilities.retains_grad else self._redo(node, MAX_NODES)
        if exact is None:
            self._all_needed = True
            raise OutOfReach
        return exact.to(probabilities.device)

    def _redo(self, node: Any, depth: int) -> torch.Tensor | None:
        kind = _kind(node) if node is not None and depth else None
        if kind == "Sigmoid":
            entry = node.metadata.get(_KEY)
            logits = entry.usable() if entry else None
            return None if logits is None else self._exact(logits)
        # Clamp's other node takes its bounds as tensors.
        if kind not in _REDO or node.name() == "ClampBackward0":
            return None
        inputs = [self._redo(source, depth - 1) for source, _ in node.next_functions]
        if any(tensor is None for tensor in inputs):
            return None
        try:
            return _REDO[kind](node, *inputs)
        except RuntimeError:  # the saved indices are freed, or the inputs are on several devices
            return None

    def _find_by_value(self, probabilities: torch.Tensor) -> torch.Tensor | None:
        for find, _ in reversed(list(self._recent)):
            entry = find()
            logits = entry.usable() if entry else None
            if logits is None or logits.numel() != probabilities.numel() or not has_values(logits):
                continue
            rounded = logits.detach().sigmoid().reshape(probabilities.shape)
            if torch.equal(rounded.to(probabilities), probabilities):
                return self._exact(logits.detach()).reshape(probabilities.shape).to(probabilities.device)
        return None

    def _exact(self, logits: torch.Tensor) -> torch.Tensor:
        self._needed_shapes.add(logits.shape[1:])
        return logits.float().sigmoid()


def _comes_from_16_bit_sigmoid(start: Any) -> bool:
    queue = deque([start])
    for _ in range(MAX_NODES):
        if not queue:
            break
        if (node := queue.popleft()) is None:
            continue
        kind = _kind(node)
        if kind == "Sigmoid" and _KEY in node.metadata:
            return True
        if kind not in _LAYERS:
            queue.extend(source for source, _ in node.next_functions)
    return False
