"""Process-wide settings that last for one run: environment flags, TF32, cuDNN autotuning and the like."""

import os
from contextlib import ExitStack
from typing import Any

import torch

from amp_nb.backends.cuda import CudaBackend
from amp_nb.compat.features import Feature, moved
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase


def set_env(stack: ExitStack, flags: tuple[tuple[str, str], ...]) -> None:
    for name, value in flags:
        if name in os.environ:
            stack.callback(os.environ.__setitem__, name, os.environ[name])
        else:
            stack.callback(os.environ.pop, name, None)
        os.environ[name] = value


def set_attribute(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def allow_tf32(stack: ExitStack) -> None:
    """Torch has an old and a new switch, and its getters raise while the two disagree."""
    matmul: Any = torch.backends.cuda.matmul
    new_value = getattr(matmul, "fp32_precision", None)
    if new_value == "tf32":
        return
    if new_value is not None:
        stack.callback(setattr, matmul, "fp32_precision", new_value)
    try:
        set_attribute(stack, matmul, "allow_tf32", True)
    except RuntimeError:
        matmul.fp32_precision = "tf32"


class Settings(Part):
    def __init__(self, run: Context) -> None:
        super().__init__(run)
        backend = run.backend
        if isinstance(backend, CudaBackend) and run.plan.runtime.device_count > 1:
            # The clock and the memory figures follow the GPUs that hold the run's models.
            run.events.model.listen(
                lambda module, _: backend.follow(x.device for x in module.parameters()), Phase.SAVE
            )

    def install(self, stack: ExitStack) -> None:
        request = self.run.plan.request
        set_env(stack, request.env)
        if request.tf32:
            allow_tf32(stack)
        if self.run.plan.device == "tpu" and self.run.plan.autocast and request.heal:
            # TorchTPU rounds fp32 operands to bf16 by default, also in the fp32 check and in cured layers.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        if request.cudnn_benchmark:
            set_attribute(stack, torch.backends.cudnn, "benchmark", True)
        if self.run.plan.dtype == "float64":
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if moved(Feature.COMPILE):  # the compiler could then trace amp_nb's own code
            stack.enter_context(torch.compiler.set_stance("force_eager"))
