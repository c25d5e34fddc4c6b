"""--emulate: the heavy ops take and give real 16-bit tensors, and compute in fp32 in between.

A Tensor Core does the same: it multiplies 16-bit values and sums them in fp32. The kernels sit below
autocast and autograd, so one registration serves forward and backward, and overflow happens as it would.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.dispatch import add_kernels
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Part

# Each op, with the results that are fp32 even in a 16-bit kernel.
HEAVY_OPS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"], ()),
    "convolution": (),
    "convolution_backward": (),
    "_scaled_dot_product_flash_attention_for_cpu": (1,),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (),
}


class Emulation(Part):
    def install(self, stack: ExitStack) -> None:
        add_kernels(stack, {name: partial(self._kernel, wide) for name, wide in HEAVY_OPS.items()})

    def _widened(self, value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype is self.run.dtype else value

    def _kernel(
        self, wide_results: tuple[int, ...], op: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        first, dtype, device = args[0], self.run.dtype, self.run.plan.device
        if first.dtype is not dtype or first.device.type != device or first.layout is not torch.strided:
            return op(*args, **kwargs)
        with autocast_flags(device, False) if torch.is_autocast_enabled(device) else nullcontext():
            result = op(*map(self._widened, args), **{name: self._widened(x) for name, x in kwargs.items()})
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(
            x if x is None or index in wide_results else x.to(dtype) for index, x in enumerate(result)
        )
