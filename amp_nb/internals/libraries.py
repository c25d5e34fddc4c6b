"""Library code that prepares data or weights with a matrix product, and is neither a module nor a loader."""

import sys
from collections.abc import Iterator
from typing import Any

# In 16 bits a sampling grid is off by whole pixels.
PRIVATE_NAMES = (
    "torchvision.transforms._functional_tensor._gen_affine_grid",
    "torchvision.transforms._functional_tensor._perspective_grid",
    "torchvision.transforms.v2.functional._geometry._affine_grid",
    "torchvision.transforms.v2.functional._geometry._perspective_grid",
)
_FUNCTIONS = [name.rpartition(".")[::2] for name in PRIVATE_NAMES]
# A quiet spectrogram underflows fp16, and so does the covariance that new embeddings are drawn from.
_METHODS = (
    ("transformers.feature_extraction_utils", "FeatureExtractionMixin", "__call__"),
    ("transformers.modeling_utils", "PreTrainedModel", "resize_token_embeddings"),
)
TRANSFORM_PACKAGES = ("torchvision.transforms", "torchaudio.transforms")


def preparing_functions() -> Iterator[tuple[Any, str]]:
    """(owner, attribute) for each that has been imported. It imports nothing."""
    for module, name in _FUNCTIONS:
        if hasattr(sys.modules.get(module), name):
            yield sys.modules[module], name
    for module, base, name in _METHODS:
        classes = list(filter(None, [getattr(sys.modules.get(module), base, None)]))
        for each in classes:
            classes += each.__subclasses__()
            if name in vars(each):
                yield each, name
