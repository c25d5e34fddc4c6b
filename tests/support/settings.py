"""What a run may change without replacing a function, each with the way to read it.

docs/architecture.md lists them, and each must read the same after a run as before.
"""

import os
import signal
import sys

import torch
from torch.optim import optimizer

from amp_nb.backends.host import ipython_shell
from amp_nb.comparison.files import guard, writers
from amp_nb.compat.autocast_blocks import own_autocast_blocks

# The starts of the names that tests give to `--env`. Libraries set other variables as they are imported.
ENV_NAMES = ("AMP", "XLA", "PJRT", "OMP", "CUDA_LAUNCH", "HF_TOKEN", "MY_TOKEN", "TOKEN", "OFFLINE", "OTHER")


def autocast_flags():
    devices = [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")]
    return devices, torch.is_autocast_cache_enabled()


def matmul_precision():
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


SETTINGS = {
    "autocast's flags: whether it is on, its dtype and its weight cache": autocast_flags,
    "the count of open `torch.autocast` blocks, which is put right after Stop": own_autocast_blocks,
    "a TorchFunctionMode": torch._C._len_torch_function_stack,
    "the stack of dispatch modes, while ops are sampled or traced": torch._C._len_torch_dispatch_stack,
    "torch's global hook for new parameters": lambda: len(
        torch.nn.modules.module._global_parameter_registration_hooks
    ),
    "torch's global hooks before and after every optimizer step": lambda: (
        len(optimizer._global_optimizer_pre_hooks),
        len(optimizer._global_optimizer_post_hooks),
    ),
    "the environment variables given to `--env`": lambda: {
        name: value for name, value in os.environ.items() if name.startswith(ENV_NAMES)
    },
    "the precision of fp32 products, under `--tf32` and on TorchTPU": matmul_precision,
    "`torch.backends.cudnn.benchmark`, under `--cudnn-benchmark`": lambda: torch.backends.cudnn.benchmark,
    "the default dtype, inside a model under fp64": torch.get_default_dtype,
    "dispatcher kernels, for `--emulate`": lambda: torch._C._dispatch_has_kernel_for_dispatch_key(
        "aten::mm", "BackendSelect"
    ),
    "the handler of SIGINT, so that Stop waits for a clean-up": lambda: signal.getsignal(signal.SIGINT),
    "the IPython shell's showtraceback": lambda: getattr(ipython_shell(), "__dict__", {}).get(
        "showtraceback"
    ),
    "sys.stdout and sys.stderr, under compare and tune": lambda: type(sys.stdout).__name__,
    "an audit hook, idle outside compare and tune, which Python cannot remove": guard._guards.copy,
    "torch.save's writer and others that open files natively, under compare and tune": lambda: [
        name for _, name, writer, _ in writers._native_writers() if writer.__name__ == "announcing"
    ],
}
