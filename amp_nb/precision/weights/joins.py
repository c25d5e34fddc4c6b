"""Lets `cat` and `stack` take bf16 tensors under fp16 autocast on a CPU, and the other way round.

CPU autocast raises for them, even in `clip_grad_norm_` on a bf16 model's gradients. Without its rule the two ops
promote their inputs themselves, as they do on CUDA.
"""

from contextlib import ExitStack

from torch.library import fallthrough_kernel

from amp_nb.compat.dispatch import Op, Registry
from amp_nb.compat.features import Feature, moved
from amp_nb.core.context import Context, Part


class MixedJoins(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        ops = () if moved(Feature.OP_REPAIRS) else (Op.find(name, "AutocastCPU") for name in ("cat", "stack"))
        self._kernels = [(op, fallthrough_kernel) for op in ops if op is not None]

    def install(self, stack: ExitStack) -> None:
        if self._kernels:
            registry = Registry()
            stack.callback(registry.clear)
            registry.add(self._kernels)
