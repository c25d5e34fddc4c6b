"""Ops that refuse a mix of 16-bit and fp32 tensors, or have no 16-bit kernel."""

from collections.abc import Iterator
from typing import Any

import torch

from amp_nb.compat.compiler import is_compiling
from amp_nb.compat.dispatch import Args, Keys, Kwargs, Op
from amp_nb.precision.repairs.constants import fitted
from amp_nb.precision.repairs.state import report
from amp_nb.state.containers import HALVES, short_name

# Any other mix, such as one with fp64, fails without autocast too, and must go on failing.
_MIXABLE = frozenset((*HALVES, torch.float32))
_WIDER = {**dict.fromkeys(HALVES, torch.float32), torch.complex32: torch.complex64}


def widened(value: Any) -> Any:
    """The value with every 16-bit tensor in it as fp32."""
    if isinstance(value, torch.Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    if isinstance(value, (tuple, list)):
        return type(value)(map(widened, value))
    if isinstance(value, dict):
        return {name: widened(item) for name, item in value.items()}
    return value


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list):
            yield from _tensors(value)


def _has_16_bits(values: Args) -> bool:
    return any(tensor.dtype in _WIDER for tensor in _tensors(values))


def _is_mixed(values: Args) -> bool:
    return len({tensor.dtype for tensor in _tensors(values)} & _MIXABLE) > 1


def cast_to_destination(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """An in-place or out= op: what is written takes the dtype of the tensor that it is written into."""
    dtype = kwargs["out"].dtype if "out" in kwargs else args[0].dtype
    if dtype in _MIXABLE:
        for place, value in enumerate(args):
            if isinstance(value, torch.Tensor) and value.dtype != dtype and value.dtype in _MIXABLE:
                report(op.name, f"cast {short_name(value.dtype)} to the destination's {short_name(dtype)}")
                args = (*args[:place], fitted(op.name, value, dtype).to(dtype), *args[place + 1 :])
    return op.resume(keys, args, kwargs)


def promote(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """An op that returns a new tensor: mixed inputs meet in fp32."""
    if not _is_mixed((*args, *kwargs.values())):
        return op.resume(keys, args, kwargs)
    report(op.name, "ran mixed inputs in fp32")
    with op.autocast_off():
        return op.resume(keys, widened(args), widened(kwargs))


def lerp(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """As the two above, but torch accepts a 0-dim weight of any dtype."""
    start, end, weight = args
    if start.dtype == end.dtype and not getattr(weight, "ndim", 0):
        return op.resume(keys, args, kwargs)
    return (cast_to_destination if op.name.endswith("_") else promote)(op, keys, args, kwargs)


def retry_in_fp32(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """Which 16-bit kernels exist depends on the device, release, shape and grad mode, so ask by trying.

    The answer is not cached: checkpointing needs the same calls in both of its passes.
    """
    try:
        return op.resume(keys, args, kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        pass  # if the fault is the caller's, the next call raises it as it would without autocast
    return _in_fp32(op, keys, args, kwargs)


def may_lack_kernel(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """As retry_in_fp32, but a traced graph would fail only when it runs, so there it does not try."""
    if _has_16_bits(args) and (is_compiling() or args[0].device.type == "xla"):
        return _in_fp32(op, keys, args, kwargs)
    return retry_in_fp32(op, keys, args, kwargs)


def lacks_kernel(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    if _has_16_bits(args):
        return _in_fp32(op, keys, args, kwargs)
    return retry_in_fp32(op, keys, args, kwargs)


def lacks_backward(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    if args[0].dtype in HALVES and args[0].requires_grad:
        return _in_fp32(op, keys, args, kwargs)
    return retry_in_fp32(op, keys, args, kwargs)


def addr(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """Its forward takes any mix; its backward needs both vectors in the result's dtype."""
    vectors = args[1:3]
    if _has_16_bits(vectors) and _is_mixed(args) and any(vector.requires_grad for vector in vectors):
        return _in_fp32(op, keys, args, kwargs)
    return op.resume(keys, args, kwargs)


def pinv(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """Autocast reaches the products inside it, even for an fp32 matrix."""
    if args[0].dtype in _MIXABLE:
        return _in_fp32(op, keys, args, kwargs)
    return op.resume(keys, args, kwargs)


def sparse_product(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    """Autocast reaches it below autograd, which then multiplies an fp32 input by a 16-bit gradient."""
    tensors = list(_tensors(args))
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if training and any(tensor.dtype == torch.float32 for tensor in tensors):
        return _in_fp32(op, keys, args, kwargs)
    return retry_in_fp32(op, keys, args, kwargs)


def rrelu_in_place(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    result = retry_in_fp32(op, keys, args, kwargs)
    return result if result.dtype == args[0].dtype else args[0].copy_(result)


def special_function(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    return lacks_kernel(op, keys, as_tensors(args), kwargs)


def as_tensors(args: Args) -> Args:
    """A Python number that the caller passed arrives as a number, where the op now expects a tensor."""
    return tuple(
        torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else torch.as_tensor(value)
        for value in args
    )


def _in_fp32(op: Op, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
    with op.autocast_off():
        result = op.resume(keys, widened(args), widened(kwargs))
    report(op.name, "ran in fp32, as it fails in 16 bits here")
    return result
