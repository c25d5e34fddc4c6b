"""Gives a copied tensor a buffer of its own, before `torch_xla.sync()` can delete a shared one.

torch_xla lets a plain copy share its source's buffer. When the source is updated, sync() reuses that buffer for
the new value, and reading the copy then fails. A target network or a moving average of the weights is such a copy.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from amp_nb.backends.xla import torch_xla_api
from amp_nb.compat.compiler import is_tracing, transparent
from amp_nb.compat.patches import Patch
from amp_nb.core.context import Context, Part
from amp_nb.core.module_calls import OUTSIDE, THREAD
from amp_nb.state.reachable import CannotRepeat, reachable

MAX_OBJECTS = 200_000

_COPY: Patch["SharedBuffers"] = Patch(Tensor, "copy_")
_CLONE: Patch["SharedBuffers"] = Patch(Tensor, "clone")  # deepcopy calls it too


@_COPY.stand_in
@transparent
def copy_(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    __tracebackhide__ = True
    if not is_dynamo_compiling() and _COPY.owner is not None and args and _would_share(self, args[0]):
        args = (args[0] * 1, *args[1:])
    return _COPY.original(self, *args, **kwargs)


@_CLONE.stand_in
@transparent
def clone(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Once a clone has been read, as when the best weights are saved, it shares its source's buffer too."""
    __tracebackhide__ = True
    in_the_cell = not is_dynamo_compiling() and _CLONE.owner is not None and THREAD.where == OUTSIDE
    if in_the_cell and self.dtype is not torch.bool and _would_share(self, self):
        return self * 1
    return _CLONE.original(self, *args, **kwargs)


def _would_share(target: Tensor, source: object) -> bool:
    return (
        isinstance(source, Tensor)
        and torch_xla_api.is_xla(target)
        and torch_xla_api.is_xla(source)
        and (source.dtype, source.shape) == (target.dtype, target.shape)
        and not is_tracing()
        and not torch_xla_api.pending([source])
    )


def _tensors_of(variables: Mapping[str, Any]) -> Iterator[Tensor]:
    seen: dict[int, Any] = {}
    for root in [value for name, value in variables.items() if not name.startswith("_")]:
        with suppress(CannotRepeat):  # so many objects are data, and not a model or a copy of one
            found = reachable([root], MAX_OBJECTS, library_depth=0, seen=seen)
            yield from (value for value, _ in found if issubclass(type(value), Tensor))


class SharedBuffers(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._started_before = False

    def install(self, stack: ExitStack) -> None:
        _COPY.install(stack, self)
        _CLONE.install(stack, self)
        if not self._started_before:
            self._started_before = True
            self._separate_earlier_copies()

    def _separate_earlier_copies(self) -> None:
        tensors = [each for each in _tensors_of(self.run.cell.variables()) if each.dtype is not torch.bool]
        sharers = defaultdict(list)
        for tensor, buffer in torch_xla_api.buffers(tensors):
            sharers[buffer].append(tensor)
        with self.run.working(), torch.no_grad():
            for group in sharers.values():
                for tensor in group if len(group) > 1 else ():
                    if not tensor.is_inference():
                        tensor.data.mul_(1)
