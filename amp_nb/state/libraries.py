"""Library code whose matrix products are data preparation or a metric, and go wrong in 16 bits.

A sampling grid is off by whole pixels, a quiet spectrogram underflows, and SSIM subtracts two rounded squares.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

# Their modules run in fp32 when they are outermost, and so does each of their functions that multiplies.
EXACT_PACKAGES = (
    "torchvision.transforms",
    "torchaudio.transforms",
    "torchaudio.functional",
    "torchaudio.compliance",
    "torchmetrics",
)
_METHODS = (
    ("transformers.feature_extraction_utils", "FeatureExtractionMixin", "__call__"),
    ("transformers.modeling_utils", "PreTrainedModel", "resize_token_embeddings"),
)
PRODUCTS = {"mm", "bmm", "addmm", "matmul", "einsum", "conv1d", "conv2d", "conv3d", "cov", "corrcoef"}
_FILTER = "_lfilter"  # torchaudio's, which convolves inside a custom Function
_MATMUL = next(
    (x.opcode, x.arg or 0) for x in dis.get_instructions(lambda a, b: a @ b) if x.opname.startswith("BINARY")
)


def uses_matmul_operator(code: CodeType) -> bool:
    """From the raw bytecode: disassembling all of torchmetrics would take a noticeable time."""
    raw = code.co_code
    return _MATMUL in zip(raw[::2], raw[1::2], strict=True)


def multiplies(code: CodeType) -> bool:
    return not PRODUCTS.isdisjoint(code.co_names) or uses_matmul_operator(code)


def _is_exact(value: Any) -> bool:
    if type(value) is not FunctionType or not str(value.__module__).startswith(EXACT_PACKAGES):
        return False
    code = getattr(inspect.unwrap(value), "__code__", value.__code__)
    return multiplies(code) or _FILTER in code.co_names


@lru_cache(maxsize=1)
def _found_among(module_count: int) -> list[tuple[Any, str]]:
    return [*_functions(), *_methods()]


def _functions() -> Iterator[tuple[Any, str]]:
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(EXACT_PACKAGES) and module is not None:
            yield from ((module, name) for name, value in list(vars(module).items()) if _is_exact(value))


def _methods() -> Iterator[tuple[Any, str]]:
    for module, base, name in _METHODS:
        classes = list(filter(None, [getattr(sys.modules.get(module), base, None)]))
        for each in classes:
            classes += [child for child in each.__subclasses__() if child not in classes]
            if name in vars(each):
                yield each, name


def exact_functions() -> list[tuple[Any, str]]:
    """(owner, attribute) wherever such a function is named, among the modules imported so far."""
    return _found_among(len(sys.modules))
