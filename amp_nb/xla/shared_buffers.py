"""Gives a copied tensor a buffer of its own, before `torch_xla.sync()` can delete a shared one.

torch_xla lets a plain copy share its source's buffer. When the source is updated, sync() reuses that buffer for
the new value, and reading the copy then fails. A target network or a moving average of the weights is such a copy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from amp_nb.backends.xla import torch_xla_api
from amp_nb.compat.compiler import is_tracing
from amp_nb.compat.patches import instead_of
from amp_nb.core.context import Context, Part
from amp_nb.core.module_calls import OUTSIDE, THREAD
from amp_nb.state.reachable import CannotRepeat, reachable

MAX_OBJECTS = 200_000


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
        if not self._started_before:
            self._started_before = True
            self._separate_earlier_copies()

    @instead_of(Tensor, "copy_", traceable=True)
    def _copy(self, copy: Callable[..., Tensor], target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args and _would_share(target, args[0]):
            args = (args[0] * 1, *args[1:])
        return copy(target, *args, **kwargs)

    @instead_of(Tensor, "clone", traceable=True)  # deepcopy calls it too
    def _clone(self, clone: Callable[..., Tensor], source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Once a clone has been read, as when the best weights are saved, it shares its source's buffer too."""
        if THREAD.where == OUTSIDE and source.dtype is not torch.bool and _would_share(source, source):
            return source * 1
        return clone(source, *args, **kwargs)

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
