"""Chooses which CUDA kernels kernels.cpp replaces by their CPU twins, and says how CUDA's would behave."""

import ctypes
import enum
import functools
import os
import time
import warnings
from collections.abc import Iterator

import t4_cuda_only
import torch


class Trait(enum.IntFlag):
    NONE = 0
    TAKES_HOST_TENSORS = 1
    WAITS = 2  # the host needs the result, or its size
    RANDOM = 4
    COPIES = 8  # waits if it crosses devices and blocks
    INDEXES = 16  # waits for a mask, or for indices on the host
    PRODUCT = 32  # 16 bits in and out and fp32 between, as on Tensor Cores


OPS_WITH = {
    Trait.TAKES_HOST_TENSORS: "_ctc_loss _ctc_loss_backward",
    Trait.WAITS: "nonzero masked_select equal _unique _unique2 unique_dim unique_consecutive bincount "
    "repeat_interleave",
    Trait.COPIES: "copy_",
    Trait.INDEXES: "index _index_put_impl_",
    Trait.PRODUCT: "mm addmm bmm baddbmm convolution convolution_backward",
}
TRAITS = {name: trait for trait, names in OPS_WITH.items() for name in names.split()}
# These launch no kernel, so CUDA's own code runs.
LEFT_ALONE = {
    *(
        "empty",
        "empty_strided",
        "_efficientzerotensor",
        "resize_",
        "_resize_output",
        "_resize_output_",
        "set_",
    ),
    *("as_strided", "as_strided_", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("is_set_to", "record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_fused_sdp_choice"),
}
# These have one kernel for all devices, which goes on to CUDA's code without the dispatcher.
SHARED_KERNELS = {"copy_", "convolution", "convolution_backward"}
CYCLES_PER_SECOND = 1.5e9


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(os.environ["STANDIN_LIBRARIES"], "kernels.so"))


def _ops_with_cuda_kernels(namespace: str) -> Iterator[tuple[str, str]]:
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith(f"{namespace}::"):
            name, _, overload = full_name.removeprefix(f"{namespace}::").partition(".")
            if name in SHARED_KERNELS or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
                yield name, overload


def _traits(name: str, overload: str) -> Trait:
    traits = TRAITS.get(name, Trait.NONE)
    if overload:  # an `out=` tensor cannot be widened
        traits &= ~Trait.PRODUCT
    _, _, tags = torch._C._get_operation_overload(f"aten::{name}", overload)
    return traits | Trait.RANDOM if torch.Tag.nondeterministic_seeded in tags else traits


@functools.cache
def replace_kernels(namespace: str) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is overridden
        for name, overload in _ops_with_cuda_kernels(namespace):
            if name not in LEFT_ALONE:
                traits = _traits(name, overload) if namespace == "aten" else Trait.NONE
                _library().standin_replace_kernel(f"{namespace}::{name}".encode(), overload.encode(), traits)


def install() -> None:
    replace_kernels("aten")
    t4_cuda_only.register()
    # There is no cuDNN and no flash attention, also for code that turns cuDNN back on.
    torch.backends.cudnn.enabled = False
    torch._C._set_cudnn_enabled = lambda arg: None
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = lambda cycles: time.sleep(cycles / CYCLES_PER_SECOND)
