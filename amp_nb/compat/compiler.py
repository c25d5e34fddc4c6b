"""Keeps torch.compile out of amp_nb's own code.

Where one of the compiler's names has moved, a run forces compiled code to run eagerly. The fallbacks here rely on that.
"""

from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch.torch_version import TorchVersion

from amp_nb.compat.features import Feature, exists, private
from amp_nb.compat.stack import frames

_MARKING = (
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame._FrameAction.SKIP",
    "torch._C._dynamo.eval_frame._FrameAction.DEFAULT",
)
PRIVATE_NAMES = {
    Feature.CORE: (
        "torch._C._len_torch_dispatch_stack",
        "torch._C._get_dispatch_mode",
        "torch._C._TorchDispatchModeKey.FAKE",
        "torch._C._TorchDispatchModeKey.PROXY",
        "torch.nn.Module._compiled_call_impl",
    ),
    Feature.COMPILE: (
        *_MARKING,
        "torch._C._dynamo.eval_frame.get_eval_frame_callback",
        "torch._guards.CompileContext.try_get",
        "torch._dynamo.OptimizedModule",
        "torch._dynamo.OptimizedModule()._orig_mod",
        "torch._dynamo.eval_frame._TorchDynamoContext().compile_wrapper",
        "torch._dynamo.exc.TorchDynamoException",
        "torch._dynamo.utils.counters",
    ),
}

Function = TypeVar("Function", bound=Callable[..., Any])


class _NeverMade(Exception):
    """Takes the place of a class of the compiler's that has moved."""


# This imports dynamo before any patch is made: it and fx remember the functions that they find at import.
_OptimizedModule = private("torch._dynamo.OptimizedModule", _NeverMade)
CompileError = private("torch._dynamo.exc.TorchDynamoException", _NeverMade)
_counters = private("torch._dynamo.utils.counters", {"stats": {"unique_graphs": 0}})
_compile_context = private("torch._guards.CompileContext.try_get", lambda: None)
_can_mark = all(map(exists, _MARKING))
_set_strategy, _Strategy, _SKIP, _DEFAULT = map(private, _MARKING)
_TRACING_MODES = (
    private("torch._C._TorchDispatchModeKey.FAKE"),
    private("torch._C._TorchDispatchModeKey.PROXY"),
)
_active_mode = private("torch._C._get_dispatch_mode")
# There, code that is called under a dispatch mode fails its guards, and is compiled again on every call.
MODES_RECOMPILE = TorchVersion(torch.__version__) < "2.11"

# Truthy between the graphs of a compiled function, where every Python call is a candidate for compiling.
inside_compiled_call: Callable[[], object] = private(
    "torch._C._dynamo.eval_frame.get_eval_frame_callback", bool
)
# These two are cheap, and one is truthy whenever a module or a backward pass is being traced.
count_dispatch_modes: Callable[[], int] = private("torch._C._len_torch_dispatch_stack")
jit_trace: Callable[[], object] = getattr(torch.jit, "is_tracing", bool)  # TorchScript is being removed


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable` for a function and its callees, without that wrapper's cost on each call."""
    if _can_mark:
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    function.__dict__["_torchdynamo_disable"] = True
    return function


def transparent(function: Function) -> Function:
    """For a pass-through wrapper: it may be traced with its caller, but never starts a graph of its own."""
    if _can_mark:
        _set_strategy(function.__code__, _Strategy(_SKIP, _DEFAULT))
    return function


def is_compiling() -> bool:
    """Whether torch.compile is tracing now. torch.compiler.is_compiling() is False in a kernel on 2.9."""
    return _compile_context() is not None


@never_compiled
def is_tracing() -> bool:
    """Whether ops are being recorded rather than run. Anything added now would be baked into a graph."""
    if count_dispatch_modes() and any(map(_active_mode, _TRACING_MODES)):
        return True
    return is_compiling() or bool(jit_trace())


def is_compiled_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper"


def is_compiled_function(function: FunctionType) -> bool:
    return function.__code__.co_name == "compile_wrapper"


def below_compiled_call(frame: FrameType | None = None) -> bool:
    """Whether a compiled function is on the call stack, even where compiling is switched off."""
    return any(map(is_compiled_call, frames(frame)))


def is_compiled(module: torch.nn.Module) -> bool:
    return isinstance(module, _OptimizedModule) or module._compiled_call_impl is not None


def compiled_apart(module: torch.nn.Module) -> Any:
    """`torch.compile(module)`, without the marks that torch, and Lightning's wrapper of it, leave on the module."""
    attributes = set(vars(module))
    compiled = torch.compile(module)
    for mark in set(vars(module)) - attributes:
        del vars(module)[mark]
    return compiled


def graphs_compiled() -> int:
    return _counters["stats"]["unique_graphs"]


def without_wrapper_names(path: str) -> str:
    """A module's path as its author wrote it, without the level that torch.compile adds."""
    if "_orig_mod" not in path:
        return path
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    return next(module.children(), module) if isinstance(module, _OptimizedModule) else module
