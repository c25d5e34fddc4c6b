"""Wrappers for the layers with 16-bit weights that autocast alone would leave in the wrong dtype."""

from typing import Any

import torch
from torch import Tensor, nn

from amp_nb.compat.kernels import NORMALISATION_LAYERS
from amp_nb.core.context import Context, Proceed
from amp_nb.core.events import Args, Kwargs
from amp_nb.state.containers import HALVES, dtype_name


def _is_4_bit(module: nn.Module) -> bool:
    """bitsandbytes' Linear4bit, which has a dtype of its own to compute in."""
    return "compute_type_is_set" in vars(module)


def _narrow_state(module: nn.Module) -> Tensor | None:
    """A normalisation layer's 16-bit weight or statistics."""
    if not isinstance(module, NORMALISATION_LAYERS):
        return None
    state = (getattr(module, name, None) for name in ("weight", "running_mean"))
    return next((each for each in state if each is not None and each.dtype in HALVES), None)


class Layers:
    """Each wrapper slows every module call a little, so it is added only once a model needs it."""

    def __init__(self, run: Context) -> None:
        self._run, self._device = run, run.plan.device
        # Where weights are converted, the model's code expects fp32 layers, even without autocast.
        self._converts = run.plan.casts_weights
        self._other_half = torch.float16 if run.dtype is torch.bfloat16 else torch.bfloat16

    def adapt(self, modules: list[nn.Module], has_other_half: bool) -> None:
        """For a model that was loaded in 16 bits, some of whose weights may not be in the run's dtype."""
        chain = self._run.around_every_module
        if self._other_half is torch.bfloat16:
            self._run.around_outermost.add(self._widen_inputs)
        if any(map(_is_4_bit, modules)):
            chain.add(self._follow_autocast, innermost=True)
        self.match_norms(modules)
        if has_other_half:
            chain.add(self._widen_other_half, innermost=True)

    def match_norms(self, modules: list[nn.Module]) -> None:
        if any(map(self._refuses_other_dtypes, modules)):
            self._run.around_every_module.add(self._match_norm_input, innermost=True)

    def _is_casting(self) -> bool:
        return torch.is_autocast_enabled(self._device) and (
            torch.get_autocast_dtype(self._device) is self._run.dtype
        )

    def _refuses_other_dtypes(self, module: nn.Module) -> bool:
        # CUDA's autocast runs the others in fp32.
        is_widened = self._device == "cuda" and isinstance(module, nn.LayerNorm | nn.GroupNorm)
        return (self._converts or not is_widened) and _narrow_state(module) is not None

    def _match_norm_input(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> object:
        state = _narrow_state(module)
        if (
            state is not None
            and args
            and (self._converts or self._is_casting())
            and self._refuses_other_dtypes(module)
        ):
            args = args[0].to(state.dtype), *args[1:]
            return self._widened(proceed(module, args, kwargs))
        return proceed(module, args, kwargs)

    def _widen_other_half(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> object:
        output = proceed(module, args, kwargs)
        return self._widened(output) if self._is_casting() else output

    def _widen_inputs(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> object:
        """The cell makes its batches in the dtype that it loaded the model in."""
        if self._is_casting():
            args, kwargs = tuple(map(self._widened, args)), {k: self._widened(v) for k, v in kwargs.items()}
        return proceed(module, args, kwargs)

    def _widened(self, output: Any) -> object:
        """An embedding returns its weights' dtype, and many ops refuse to mix bf16 with fp16."""
        is_other_half = isinstance(output, Tensor) and output.dtype is self._other_half
        return output.float() if is_other_half and output.device.type == self._device else output

    def _follow_autocast(self, module: nn.Module, args: Args, kwargs: Kwargs, proceed: Proceed) -> object:
        if not _is_4_bit(module):
            return proceed(module, args, kwargs)
        is_on = torch.is_autocast_enabled(self._device)
        dtype = torch.get_autocast_dtype(self._device) if is_on else torch.float32
        if not self._run.own_work:
            self._run.observed.add((self._device, dtype_name(dtype)))
        settings, bias = vars(module), module.bias
        before = {name: settings[name] for name in ("compute_dtype", "compute_type_is_set")}
        bias_data = bias.data if isinstance(bias, Tensor) else None  # the layer would convert it for good
        try:
            settings.update(compute_dtype=dtype, compute_type_is_set=True)
            return proceed(module, args, kwargs)
        finally:
            settings.update(before)
            if isinstance(bias, Tensor) and bias_data is not None and not bias.requires_grad:
                bias.data = bias_data
