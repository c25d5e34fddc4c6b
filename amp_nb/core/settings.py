"""Process-wide settings that last for one run: environment flags, TF32 and cuDNN autotuning."""

import os
from contextlib import ExitStack
from typing import Any

import torch

from amp_nb.core.context import Part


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
    def install(self, stack: ExitStack) -> None:
        request = self.run.plan.request
        set_env(stack, request.env)
        if request.tf32:
            allow_tf32(stack)
        if request.cudnn_benchmark:
            set_attribute(stack, torch.backends.cudnn, "benchmark", True)
