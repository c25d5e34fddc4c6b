"""Recognises a failed allocation. Only some of torch's allocators raise `torch.OutOfMemoryError`."""

import re

import torch

_WORDING = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory"
    r"|std::bad_alloc"
    r"|(CUDA|HIP|XPU|MPS backend)( error:)? out of memory"
    r"|(CUBLAS|CUDNN|CUSPARSE|HIPBLAS)_STATUS_\w*ALLOC(ATION)?_FAILED"
    r"|Invalid buffer size"  # MPS, for one tensor that is larger than the device
    r"|RESOURCE_EXHAUSTED"  # XLA
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error says that a device, or the host, had no room for an allocation."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # XLA reports it as a ValueError when a value is read.
    return isinstance(error, (RuntimeError, ValueError)) and _WORDING.search(str(error)) is not None
