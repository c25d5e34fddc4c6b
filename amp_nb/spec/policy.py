"""What each precision means: the dtype that products run in, the dtype of the weights, and loss scaling."""

from dataclasses import dataclass, replace

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


@dataclass(frozen=True)
class Policy:
    name: str
    compute: str  # the plain precision that matrix products run in: a key of DTYPES
    converts_weights: bool = False  # to the compute dtype, until the run ends
    has_master: bool = False  # an fp32 copy of the converted weights takes the updates
    scales_loss: bool = False
    fp8_linears: bool = False  # large Linear layers multiply in float8, and `compute` is for the rest

    @property
    def arithmetic(self) -> str:
        """The plain precision that the device needs hardware for."""
        return "fp8" if self.fp8_linears else self.compute

    @property
    def dtype(self) -> str:
        """torch's name for the dtype that matrix products run in."""
        return DTYPES[self.compute]

    @property
    def autocast(self) -> bool:
        return self.compute in ("bf16", "fp16")


POLICIES = {
    policy.name: policy
    for policy in (
        Policy("fp32", "fp32"),
        Policy("bf16", "bf16"),
        Policy("fp16", "fp16", scales_loss=True),
        Policy("bf16-true", "bf16", converts_weights=True),
        Policy("fp16-true", "fp16", converts_weights=True),
        Policy("fp16-master", "fp16", converts_weights=True, has_master=True, scales_loss=True),
        Policy("fp8", "bf16", fp8_linears=True),
        Policy("fp64", "fp64", converts_weights=True),
    )
}
# fp8 as previewed on a device whose native 16 bits are fp16.
FP8_OVER_FP16 = replace(POLICIES["fp16"], name="fp8", fp8_linears=True)
