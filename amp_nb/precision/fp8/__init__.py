"""fp8: large Linear layers multiply in float8 through torchao, and autocast runs the rest in 16 bits."""

from amp_nb.precision.fp8.part import Fp8Linears

__all__ = ["Fp8Linears"]
