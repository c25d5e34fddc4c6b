"""The torch releases that amp_nb has been tested on, and the way back to one of them."""

import re
from importlib import metadata

import torch

from amp_nb.spec.errors import AmpError

TESTED = ((2, 8), (2, 9), (2, 11), (2, 16))
# Each is built for one torch release, so pip has to choose them together with it.
_COMPANIONS = ("torchvision", "torchaudio")


def torch_version() -> str:
    return str(torch.__version__)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)[:2]))


def is_tested() -> bool:
    """A nightly or a build from source is not the release whose number it bears."""
    version = torch_version().partition("+")[0]
    return _release(version) in TESTED and re.fullmatch(r"[0-9.]+", version) is not None


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def pip_line() -> str:
    """Installs the newest tested torch that this Python has, or the one that torch_xla was built for."""
    xla = _release(_installed("torch_xla") or "")
    oldest, newest = (xla, xla) if xla in TESTED else (TESTED[0], TESTED[-1])
    words = [f'"torch>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"']
    if oldest <= _release(torch_version()) <= newest:  # pip would find nothing to do
        words.insert(0, "--force-reinstall")
    return " ".join(["pip install", *words, *filter(_installed, _COMPANIONS)])


def way_back() -> str:
    return f"Update amp_nb, or install a torch that it knows and restart the kernel: {pip_line()}"


def refusal(fault: str) -> AmpError:
    return AmpError(f"torch {torch_version()} {fault}. {way_back()}")
