"""The kernel's process-wide torch settings, which a fresh process would not have."""

import warnings
from typing import Any

import torch

_CUDNN = ("enabled", "benchmark", "deterministic")


def read_settings() -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch 2.9 urges the newer switch on whoever reads this one
            matmul = torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set through the newer switch
        matmul = "high"
    return {
        "dtype": torch.get_default_dtype(),
        "device": torch.get_default_device().type,
        "grad": torch.is_grad_enabled(),
        "matmul": matmul,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn": {name: getattr(torch.backends.cudnn, name) for name in _CUDNN},
    }


def apply_settings(settings: dict[str, Any]) -> None:
    torch.set_default_dtype(settings["dtype"])
    torch.set_grad_enabled(settings["grad"])
    if settings["device"] != "cpu":
        torch.set_default_device(settings["device"])
    if settings["matmul"] != "highest":
        torch.set_float32_matmul_precision(settings["matmul"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
    for name, value in settings["cudnn"].items():
        setattr(torch.backends.cudnn, name, value)
