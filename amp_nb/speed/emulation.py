"""--emulate: the heavy ops take and give real 16-bit tensors, and compute in fp32 in between.

A Tensor Core does the same: it multiplies 16-bit values and sums them in fp32. The kernels sit below
autocast and autograd, so one registration serves forward and backward, and overflow happens as it would.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from amp_nb.compat.dispatch import Op, Registry
from amp_nb.core.autocast import autocast_flags
from amp_nb.core.context import Context, Part

# Each op, with the results that are fp32 even in a 16-bit kernel.
HEAVY_OPS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot"], ()),
    "convolution": (),
    "convolution_backward": (),
    "_scaled_dot_product_flash_attention_for_cpu": (1,),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (),
}


class Emulation(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        found = ((Op.find(name, "BackendSelect"), wide) for name, wide in HEAVY_OPS.items())
        self._kernels = [(op, self._kernel(op, wide)) for op, wide in found if op is not None]

    def install(self, stack: ExitStack) -> None:
        registry = Registry()
        stack.callback(registry.clear)
        registry.add(self._kernels)

    def _kernel(self, op: Op, wide_results: tuple[int, ...]) -> Callable[..., Any]:
        dtype, device = self.run.dtype, self.run.plan.device

        def widened(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype is dtype else value

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            first = args[0]
            if first.dtype is not dtype or first.device.type != device or first.layout is not torch.strided:
                return op.resume(keys, args, kwargs)
            with autocast_flags(device, False) if torch.is_autocast_enabled(device) else nullcontext():
                result = op.resume(
                    keys, tuple(map(widened, args)), {k: widened(v) for k, v in kwargs.items()}
                )
            if isinstance(result, Tensor):
                return result.to(dtype)
            return tuple(
                each if each is None or index in wide_results else each.to(dtype)
                for index, each in enumerate(result)
            )

        return kernel
