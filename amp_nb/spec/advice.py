"""The precisions that advice may name on a runtime. It never names one that is emulated or missing."""

from amp_nb.spec.policy import POLICIES
from amp_nb.spec.runtime import Runtime


def may_name(runtime: Runtime, precision: str) -> bool:
    """Whether the device has hardware for this precision, which is any key of POLICIES."""
    return runtime.support(POLICIES[precision].arithmetic) == "native"


def choices(runtime: Runtime, *precisions: str) -> str:
    """Those of these precisions that may be named, as in "fp32, bf16 or fp16"; fp32 if there is none."""
    *others, last = [name for name in precisions if may_name(runtime, name)] or ["fp32"]
    return f"{', '.join(others)} or {last}" if others else last


def wider_range(runtime: Runtime) -> str:
    """What to use instead of fp16 when values overflow or underflow it: bf16, or else fp32."""
    return choices(runtime, "bf16")


def native_16_bits(runtime: Runtime) -> str | None:
    """The 16-bit precision to suggest for speed or memory; None where the device has neither."""
    return next((name for name in ("bf16", "fp16") if may_name(runtime, name)), None)
