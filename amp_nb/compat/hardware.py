"""Which 16-bit instructions this CPU has."""

import torch

PRIVATE_NAMES = (
    "torch.cpu._is_avx512_bf16_supported",
    "torch.cpu._is_amx_fp16_supported",
)


def x86_native_precisions() -> set[str]:
    # oneDNN's own test is no use here: it also says yes on AVX-512 without bf16 instructions.
    tests = {"bf16": torch.cpu._is_avx512_bf16_supported, "fp16": torch.cpu._is_amx_fp16_supported}
    return {precision for precision, test in tests.items() if test()}
