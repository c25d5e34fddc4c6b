"""Names the option that cures an error which 16 bits caused and no repair covers."""

import linecache
import re
import shlex
from collections.abc import Iterator
from traceback import walk_tb
from types import FrameType

import torch

from amp_nb.compat.dispatch import MODULE_CALL
from amp_nb.spec.policy import POLICIES
from amp_nb.state.containers import HALVES, tensors_in
from amp_nb.state.models import named_modules

_NAMES_16_BITS = re.compile(
    r"Half\b|HalfTensor|BFloat16|(?<![a-z])b?float16|complex32|half.precision|Low precision|to autocast"
    r"|mixed dtype \(CPU\)|other than float and double"
)
_NAMES_FP32 = re.compile(r"\b[Ff]loat(32)?\b|FloatTensor")
# A clash with one of these is there in fp32 too.
_NAMES_OTHER_DTYPE = re.compile(
    r"\b([Dd]ouble|float64|[Ll]ong|int64|Int|Byte|uint8|Bool|Short|Char)(Tensor)?\b|\(((un)?signed char|int|bool)\)"
)
# Tensors on two devices. These messages name a dtype too.
_ABOUT_DEVICES = re.compile(r"Expected XLA tensor|not an XLA tensor|on the same device")
_TENSOR_TYPE = re.compile(r"(?:torch\.(\w+\.)?\w+Tensor|(CPU|CUDA|MPS|XLA)\w+Type)\b")
_ABOUT_DTYPES = re.compile(r"dtype|scalar ?type|same type|FloatTensor|float32", re.IGNORECASE)
# torch prints a 16-bit tensor with its dtype, whatever the complaint is.
_PRINTED_TENSOR = re.compile(r"tensor\(.*?dtype=torch\.b?float16[^)]*\)", re.DOTALL)
# The checks of torch.distributions that rounding alone can break.
_EXACT_CONSTRAINT = re.compile(r"(Simplex|Symmetric|Positive(Definite|Semidefinite)|CorrCholesky)\(\)")
# NumPy's and scikit-learn's checks of a softmax.
_NOT_SUMMING_TO_ONE = re.compile(r"robabilities do not sum to 1|sum\(pvals|should sum up to 1")
_FRAMES_WITH_CULPRITS = 4


def hint_for(error: BaseException, precision: str, wider: str = "fp32") -> str | None:
    """One or two sentences for under the traceback; None unless the error looks caused by 16 bits.

    `wider` is the precision to suggest for a value that fp16 cannot hold.
    """
    if "16" not in precision or not isinstance(error, Exception):
        return None
    try:
        return _hint(error, precision, wider)
    except Exception:  # the objects are the user's; a hint must never replace their error
        return None


def _hint(error: Exception, precision: str, wider: str) -> str | None:
    steps = [step for step in walk_tb(error.__traceback__) if not _is_ours(step[0])]
    frames = [frame for frame, _ in steps]
    message = str(error)
    if isinstance(error, ValueError) and _NOT_SUMMING_TO_ONE.search(message):
        return (
            f"A softmax in {POLICIES[precision].compute} sums to 1 only roughly. Compute it from the "
            "model's fp32 output, divide it by its sum, or add --keep-fp32 '*Softmax' if it is a module."
        )
    if not steps or not _caused_by_16_bits(error, message, steps):
        return None
    if POLICIES[precision].converts_weights:
        return (
            f"{precision} stores the weights in 16 bits, and this code needs fp32. "
            f"Run the cell with {POLICIES[precision].compute}, which keeps them in fp32."
        )
    cure = _cure(frames)
    if precision == "fp16" and "without overflow" in message:
        return f"This value is beyond fp16's limit of 65504. Use {wider}, or {cure}."
    return f"This error looks caused by {precision}. To run the code that raised it in fp32, {cure}."


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "amp_nb"


def _caused_by_16_bits(error: Exception, message: str, steps: list[tuple[FrameType, int]]) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, NameError, AttributeError, ImportError, SyntaxError)):
        return False
    if _EXACT_CONSTRAINT.search(message):
        return bool(_PRINTED_TENSOR.search(message)) and "nan" not in message
    if "invalid values" in message or _mixes_devices(message):
        return False
    message = _PRINTED_TENSOR.sub("", message)
    if _NAMES_OTHER_DTYPE.search(message) and not _NAMES_FP32.search(message):
        return False
    if _NAMES_16_BITS.search(message):
        return True
    frame, line = steps[-1]
    if isinstance(error, AssertionError):
        message += linecache.getline(frame.f_code.co_filename, line)
    if _NAMES_OTHER_DTYPE.search(message) or not _ABOUT_DTYPES.search(message):
        return False
    return any(
        tensor.dtype in HALVES
        for frame, _ in steps[-_FRAMES_WITH_CULPRITS:]
        for tensor in tensors_in(list(frame.f_locals.values()))
    )


def _mixes_devices(message: str) -> bool:
    """As in "Input type (CPUBFloat16Type) and weight type (torch.cuda.HalfTensor) should be the same"."""
    devices = {(old or new or "cpu").strip(".").lower() for old, new in _TENSOR_TYPE.findall(message)}
    return len(devices) > 1 or bool(_ABOUT_DEVICES.search(message))


def _cure(frames: list[FrameType]) -> str:
    for frame in frames:
        if frame.f_code.co_name == "backward" and (function := _autograd_function(frame)):
            callers = [f"--keep-fp32 {shlex.quote(name)}" for name in _classes_that_call(function, frame)]
            if callers:
                return f"add {' '.join(callers)}"
            return f"add --keep-fp32 and the name of the module that calls {function}, or else --scope model"
    if frames[-1].f_globals.get("__name__") == "torch.autograd.graph":
        return "add --keep-fp32 and the name of the module whose backward failed"
    called = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == MODULE_CALL]
    modules = [module for module in called if isinstance(module, torch.nn.Module)]
    if not modules:
        return "call .float() on its 16-bit input, or add --scope model"
    if any(weight.dtype in HALVES for weight in modules[-1].parameters()):
        return "call .float() on the model, whose weights have 16 bits"
    return f"add --keep-fp32 {shlex.quote(_name(modules[-1], modules[0], frames[0]))}"


def _name(module: torch.nn.Module, outermost: torch.nn.Module, cell: FrameType) -> str:
    """Its path in the largest model that holds it, which the cell may not have called; else its class."""
    variables = [*cell.f_globals.values(), *cell.f_locals.values()]
    models = [outermost, *(value for value in variables if issubclass(type(value), torch.nn.Module))]
    trees = sorted((list(named_modules(model)) for model in models), key=len, reverse=True)
    paths = (path for tree in trees for path, each in tree if each is module)
    return next(paths, "") or type(module).__name__


def _autograd_function(frame: FrameType) -> str | None:
    """The name of the custom Function whose backward this frame runs."""
    for value in frame.f_locals.values():
        if isinstance(value, torch.autograd.function.BackwardCFunction):
            return type(value).__name__.removesuffix("Backward")
    return None


def _classes_that_call(function: str, frame: FrameType) -> Iterator[str]:
    """No module is on the stack in backward, so look for those defined beside the Function."""
    for value in list(frame.f_globals.values()):
        if isinstance(value, type) and issubclass(value, torch.nn.Module):
            code = getattr(value.forward, "__code__", None)
            if code is not None and function in code.co_names:
                yield value.__name__
