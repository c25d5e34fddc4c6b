"""Runs what torch.func differentiates in fp32. Its gradients cannot be scaled, and in fp16 small ones become zero."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from amp_nb.compat.autograd import GRAD_TRANSFORM
from amp_nb.compat.patches import Patching, instead_of
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Proceed
from amp_nb.core.events import Args, Kwargs


class TorchFunc(Patching):
    def __init__(self, run: Context) -> None:
        self._run = run
        self._depth = 0

    @instead_of(*GRAD_TRANSFORM, traceable=True)
    def _transform(self, transform: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._around(transform(*args, **kwargs))

    @contextmanager
    def _around(self, transform: Any) -> Iterator[Any]:
        run = self._run
        run.facts["torch.func"] = "differentiated in fp32, as its gradients cannot be scaled"
        run.around_outermost.add(self._model_call)  # each call of a model sets autocast's flags anew
        self._depth += 1
        try:
            with transform as level, self._products_in_fp32():
                yield level
        finally:
            self._depth -= 1

    def _model_call(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if not self._depth:
            return proceed(module, args, kwargs)
        with self._products_in_fp32():
            return proceed(module, args, kwargs)

    def _products_in_fp32(self) -> autocast_flags:
        """Autocast stays on, so that it widens the weights of a 16-bit checkpoint."""
        device = self._run.plan.device
        return autocast_flags(device, torch.is_autocast_enabled(device), torch.float32)
