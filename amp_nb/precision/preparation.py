"""Keeps autocast out of libraries that prepare data or compute metrics, when the cell calls them outside a model."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any, ClassVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from amp_nb.compat.compiler import transparent
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Part
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.core.settings import set_attribute
from amp_nb.state.containers import to_fp32
from amp_nb.state.libraries import exact_functions


@functools.lru_cache(maxsize=1024)
def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    @transparent
    def exactly(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling() or Preparation.device is None or THREAD.where == INSIDE:
            return function(*args, **kwargs)
        if len({each.dtype for each in args if isinstance(each, Tensor) and each.is_floating_point()}) > 1:
            args = tuple(to_fp32(each) if isinstance(each, Tensor) else each for each in args)
        with autocast_flags(Preparation.device, False):
            return function(*args, **kwargs)

    exactly.__dict__["__prepare_scriptable__"] = lambda: function
    return exactly


class Preparation(Part):
    device: ClassVar[str | None] = None  # of the run that is active

    def __init__(self, run: Context) -> None:
        super().__init__(run)
        self._replaced: list[tuple[Any, str, Any]] = []
        self._modules_seen = 0
        # The cell itself may import the library.
        run.events.op.listen(self._cover_new_imports)
        run.events.model.listen(self._cover_new_imports)

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._uncover)
        set_attribute(stack, Preparation, "device", self.run.plan.device)
        self._cover()

    def _cover_new_imports(self, *_: Any) -> None:
        if len(sys.modules) != self._modules_seen and Preparation.device is not None:
            self._uncover()
            self._cover()

    def _cover(self) -> None:
        self._modules_seen = len(sys.modules)
        self._replaced = [(owner, name, getattr(owner, name)) for owner, name in exact_functions()]
        for owner, name, function in self._replaced:
            setattr(owner, name, _without_autocast(function))

    def _uncover(self) -> None:
        for owner, name, function in self._replaced:
            setattr(owner, name, function)
        # A module that was imported meanwhile may have taken a stand-in for its own.
        for owner, name in exact_functions() if len(sys.modules) != self._modules_seen else ():
            function = getattr(owner, name)
            if type(function) is FunctionType and function.__code__.co_filename == __file__:
                setattr(owner, name, vars(function)["__wrapped__"])
        self._replaced = []
