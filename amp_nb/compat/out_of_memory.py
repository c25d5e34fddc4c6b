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
_REQUEST = re.compile(r"(?:to allocate|buffer size:) (\d+(?:\.\d+)?) ?([KMG]?)", re.IGNORECASE)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error says that a device, or the host, had no room for an allocation."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # XLA reports it as a ValueError when a value is read.
    return isinstance(error, (RuntimeError, ValueError)) and _WORDING.search(str(error)) is not None


def requested_bytes(error: BaseException) -> int:
    """The size of the allocation that failed; 0 if the error does not say."""
    found = _REQUEST.search(str(error))
    return round(float(found[1]) * 1024 ** " KMG".index(found[2].upper() or " ")) if found else 0


def out_of_memory_behind(error: BaseException | None) -> BaseException | None:
    """The failed allocation that is this error or its cause: a library may raise its own error instead."""
    seen = set()
    while error is not None and id(error) not in seen:
        if is_out_of_memory(error):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None
