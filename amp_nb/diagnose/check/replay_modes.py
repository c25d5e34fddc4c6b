"""The three ways in which a batch is replayed, each as a TorchFunctionMode.

All three switch dropout off and draw other random numbers in fp32, since a draw depends on its dtype.
"""

import weakref
from collections.abc import Callable
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amp_nb.compat.function_modes import is_weight
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.events import Args, Kwargs
from amp_nb.precision.widening import call_widened, operands_of, widened, written_by
from amp_nb.state.containers import HALVES, is_readable, tensors_in
from amp_nb.state.rollback import CannotRollBack, Rollback

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
PRODUCTS = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "mv"),
    *("einsum", "tensordot", "multi_head_attention_forward", "convolution", "_grouped_mm", "grouped_mm"),
    *(f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3)),
    *_RECURRENT,
    *(f"{name}_cell" for name in _RECURRENT),
}
_DRAWS = {"rand", "randn", "rand_like", "randn_like", "normal", "bernoulli", "multinomial", "gumbel_softmax"}
_DRAWS_IN_PLACE = {"normal_", "uniform_", "bernoulli_", "exponential_"}
# Their names do not say that they write to the tensors after the first.
_UPDATING_STATISTICS = {"batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant"}
LEAST_ROWS, MOST_ROWS = 8, 4096
LEAST_OFFSET = 8.0  # nearly constant features near 1 are common, and harmless
Function = Callable[..., Any]


def _memory_of(tensor: Tensor) -> int:
    """Equal for tensors that share their memory."""
    try:
        return id(tensor) if tensor.device.type == "xla" else tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # sparse, or wrapped by torch.func
        return id(tensor)


def _without_dropout(name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if name == "scaled_dot_product_attention":
        return (
            (args, {**kwargs, "dropout_p": 0.0}) if len(args) < 5 else ((*args[:4], 0.0, *args[5:]), kwargs)
        )
    if name == "multi_head_attention_forward":
        return args, {**kwargs, "training": False}
    if name in _RECURRENT:
        return tuple(0.0 if type(each) is float else each for each in args), kwargs
    return args, kwargs


class ReplayMode(TorchFunctionMode):
    """What the three have in common: no lasting write, and the same random numbers."""

    def __init__(self, device: str, dtype: torch.dtype, rollback: Rollback, spare_bytes: int) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype
        self._rollback, self._spare_bytes = rollback, spare_bytes
        self._made: set[int] = set()  # the memory of this pass's own tensors, which it may write to

    def __torch_function__(
        self, function: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if "dropout" in name and args:
            return args[0]
        if "c10d" in str(getattr(function, "__module__", "")):  # each rank replays as often as it needs to
            raise CannotRollBack("the model exchanges tensors with other processes")
        self._protect(name, function, args, kwargs)
        if type(function) is MethodWrapperType:
            return self.compute(name, function, args, kwargs)
        if name in _DRAWS or name in _DRAWS_IN_PLACE:
            result = self._draw(name, function, args, kwargs)
        else:
            result = self.compute(name, function, *_without_dropout(name, args, kwargs))
        results = [result] if isinstance(result, Tensor) else list(tensors_in(result))
        given = set(map(_memory_of, operands_of(args, kwargs))) if results else set()
        for tensor in results:
            if (memory := _memory_of(tensor)) not in given and not (
                tensor.device.type == "xla" and name == "detach"
            ):
                self._made.add(memory)
                self.note_new(tensor)
        return result

    def compute(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def note_new(self, tensor: Tensor) -> None:
        """An op has allocated this tensor."""

    def _protect(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> None:
        written = written_by(function, args, kwargs)
        if name in _UPDATING_STATISTICS:
            written = [each for each in operands_of(args, kwargs)[1:] if not each.requires_grad]
        elif name.startswith("embedding") and kwargs.get("max_norm") is not None:
            written = [args[1]]
        for tensor in written:
            if _memory_of(tensor) not in self._made:
                if self._rollback.saved_bytes + tensor.numel() * tensor.element_size() > self._spare_bytes:
                    raise CannotRollBack(
                        "it changes large tensors in place, and copies would take too much memory"
                    )
                self._rollback.before_write(tensor)

    def _draw(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        first = next(iter(operands_of(args, kwargs)), None)
        dtype = kwargs.get("dtype") or (None if first is None else first.dtype)
        if dtype not in HALVES:
            return function(*args, **kwargs)
        wide_kwargs = {**kwargs, "dtype": torch.float32} if "dtype" in kwargs else kwargs
        drawn = function(*widened(args), **wide_kwargs)
        if name in _DRAWS_IN_PLACE:
            return args[0].copy_(drawn)
        return drawn.to(dtype) if drawn.is_floating_point() else drawn


class AsItRuns(ReplayMode):
    """Under autocast, as the run itself computes. It also measures the memory that the pass takes."""

    live_bytes = peak_bytes = largest_bytes = 0
    # The share of an input feature's variation that the first 16-bit layer rounds away, such as a year's.
    hidden_variation: Tensor | None = None

    def compute(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.hidden_variation is None and name in PRODUCTS and torch.is_autocast_enabled(self.device):
            is_layer = name == "linear" and len(args) > 1 and args[0].dtype is torch.float32
            self.hidden_variation = self._hidden_variation(args[0].detach()) if is_layer else torch.zeros(())
        return function(*args, **kwargs)

    def _hidden_variation(self, inputs: Tensor) -> Tensor:
        if not is_readable(inputs) or inputs.dim() < 2 or inputs.numel() < LEAST_ROWS * inputs.shape[-1]:
            return torch.zeros(())
        most_rows = min(MOST_ROWS, max(2**17 // inputs.shape[-1], LEAST_ROWS))
        exact = inputs[:most_rows].flatten(0, -2)[:most_rows]
        spread, offset = exact.std(0), exact.mean(0).abs()
        lost = ((exact.to(self.dtype).float() - exact).std(0) / spread).nan_to_num(0, 0, 0)
        return (lost * (offset > LEAST_OFFSET) * (spread > offset * 1e-6)).max()

    def note_new(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and tensor.layout is torch.strided and _memory_of(tensor) != id(tensor):
            storage = tensor.untyped_storage()
            self._count(storage.nbytes())
            self.largest_bytes = max(self.largest_bytes, storage.nbytes())
            weakref.finalize(storage, self._count, -storage.nbytes())

    def _count(self, change: int) -> None:
        self.live_bytes += change
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


class InFp32(ReplayMode):
    """The reference. Weights that are stored in 16 bits are widened for one op at a time."""

    def compute(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if not torch.is_autocast_enabled(self.device):
            return call_widened(function, args, kwargs)
        with autocast_flags(self.device, False):  # the model has an autocast block of its own
            return call_widened(function, args, kwargs)


class RoundedProducts(InFp32):
    """The floor: products with a weight run in 16 bits, and everything between them in fp32.

    No cure that keeps the model's layers in 16 bits can come closer to fp32 than this.
    """

    jitter = 0  # any other number nudges each product's input, so that its rounding falls another way
    # Given, a product that comes near fp16's limit runs in fp32, and this is told of it.
    on_overflow: Callable[[], None] | None = None

    def __init__(self, device: str, dtype: torch.dtype, rollback: Rollback, spare_bytes: int) -> None:
        super().__init__(device, dtype, rollback, spare_bytes)
        self._computed_weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def _is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._computed_weights or (is_weight(tensor) and _is_parameter(tensor))

    def compute(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        operands = [] if type(function) is MethodWrapperType else operands_of(args, kwargs)
        weights = [self._is_weight(each) for each in operands]
        if name in PRODUCTS and any(weights) and not all(weights):
            return self._rounded(name, function, args, kwargs)
        result = super().compute(name, function, args, kwargs)
        # Such as the weight that weight_norm computes, or one with a LoRA update merged in.
        is_made_of_weights = any(weights) and all(
            x or not t.dim() for x, t in zip(weights, operands, strict=True)
        )
        for tensor in tensors_in(result) if is_made_of_weights else ():
            self._computed_weights[id(tensor)] = tensor
        return result

    def _rounded(self, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        nudged = tuple(map(self._nudged, args)) if self.jitter else args
        with autocast_flags(self.device, True, self.dtype):
            result = widened(function(*nudged, **kwargs))
        if self.on_overflow is not None:
            limit = torch.finfo(self.dtype).max / 2
            values = [
                *tensors_in(result),
                *(each for each in operands_of(args, kwargs) if not self._is_weight(each)),
            ]
            is_mask = name == "multi_head_attention_forward"  # its masks hold -inf
            if not all(
                each.abs().max() < limit for each in values[: 1 if is_mask else None] if is_readable(each)
            ):
                self.on_overflow()
                return super().compute(name, function, args, kwargs)
        return result

    def _nudged(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not is_readable(value) or self._is_weight(value):
            return value
        pattern = wavy(value, self.jitter) * torch.finfo(self.dtype).eps / 2
        return value + value.nan_to_num(0, 0, 0) * pattern


def _is_parameter(tensor: Tensor) -> bool:
    """A trainable leaf that is no parameter is an input here."""
    return isinstance(tensor, nn.Parameter) or not tensor.is_leaf or not tensor.requires_grad


def wavy(like: Tensor, phase: int = 0) -> Tensor:
    """Values from -1 to 1 with no pattern that a model would notice, drawn from no generator."""
    period = (
        torch.arange(min(like.numel(), 4099), device=like.device).float().square().mul(0.37).add(phase).sin()
    )
    return period.to(like.dtype).repeat(-(-like.numel() // len(period)))[: like.numel()].view(like.shape)
