"""Keeps torch.compile out of amp_nb's own code."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

# Imported before any patch is made: dynamo and fx remember the functions that they find at import.
import torch._dynamo
from torch._C._dynamo import eval_frame
from torch.torch_version import TorchVersion

PRIVATE_NAMES = (
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._dynamo.eval_frame.get_eval_frame_callback",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame._FrameAction.SKIP",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._get_dispatch_mode",
    "torch._C._TorchDispatchModeKey.FAKE",
    "torch._C._TorchDispatchModeKey.PROXY",
    "torch._C._get_tracing_state",
    "torch._guards.CompileContext.try_get",
    "torch._dynamo.OptimizedModule",
    "torch._dynamo.exc.TorchDynamoException",
    "torch._dynamo.utils.counters",
)

Function = TypeVar("Function", bound=Callable[..., Any])
_frames: Any = eval_frame
_SKIP, _DEFAULT = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
_compile_context = torch._guards.CompileContext.try_get
# There, code that is called under a dispatch mode fails its guards, and is compiled again on every call.
MODES_RECOMPILE = TorchVersion(torch.__version__) < "2.11"
CompileError = torch._dynamo.exc.TorchDynamoException

# Truthy between the graphs of a compiled function, where every Python call is a candidate for compiling.
inside_compiled_call: Callable[[], object] = _frames.get_eval_frame_callback
# These two are cheap, and one is truthy whenever a module or a backward pass is being traced.
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
jit_trace: Callable[[], object] = torch._C._get_tracing_state


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable` for a function and its callees, without that wrapper's cost on each call."""
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(_SKIP, _SKIP))
    function.__dict__["_torchdynamo_disable"] = True
    return function


def transparent(function: Function) -> Function:
    """For a pass-through wrapper: it may be traced with its caller, but never starts a graph of its own."""
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(_SKIP, _DEFAULT))
    return function


def is_compiling() -> bool:
    """Whether torch.compile is tracing now. torch.compiler.is_compiling() is False in a kernel on 2.9."""
    return _compile_context() is not None


@never_compiled
def is_tracing() -> bool:
    """Whether ops are being recorded rather than run. Anything added now would be baked into a graph."""
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        return True
    return is_compiling() or torch._C._get_tracing_state() is not None


def is_compiled_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper"


def below_compiled_call(frame: FrameType | None = None) -> bool:
    """Whether a compiled function is on the call stack, even where compiling is switched off."""
    frame = frame or sys._getframe()
    while frame is not None and not is_compiled_call(frame):
        frame = frame.f_back
    return frame is not None


def is_compiled(module: torch.nn.Module) -> bool:
    return isinstance(module, torch._dynamo.OptimizedModule) or module._compiled_call_impl is not None


def compiled_apart(module: torch.nn.Module) -> Any:
    """`torch.compile(module)`, without the mark that newer releases leave on the module."""
    compiled = torch.compile(module)
    vars(module).pop("_is_torch_compile", None)
    return compiled


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def without_wrapper_names(path: str) -> str:
    """A module's path as its author wrote it, without the level that torch.compile adds."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module
