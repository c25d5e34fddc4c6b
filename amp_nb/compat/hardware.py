"""Which 16-bit instructions this CPU has."""

import torch

from amp_nb.compat.features import Feature, private

_PROBES = {"bf16": "torch.cpu._is_avx512_bf16_supported", "fp16": "torch.cpu._is_amx_fp16_supported"}
PRIVATE_NAMES = {Feature.CPU_PROBE: tuple(_PROBES.values())}
HAS_PUBLIC_PROBE = hasattr(torch.cpu, "get_capabilities")  # 2.9 has none


def x86_native_precisions() -> set[str]:
    # oneDNN's own test is no use here: it also says yes on AVX-512 without bf16 instructions.
    if HAS_PUBLIC_PROBE:
        has = torch.cpu.get_capabilities()
        return {
            precision for precision, name in (("bf16", "avx512_bf16"), ("fp16", "amx_fp16")) if has.get(name)
        }
    return {precision for precision, name in _PROBES.items() if private(name, bool)()}
