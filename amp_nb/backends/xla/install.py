"""Whether torch_xla can be imported, and the pip line that cures it when it cannot.

Its wheel names no torch version, so pip allows pairs whose import fails with "undefined symbol".
"""

import os
import re
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

OLDEST, NEWEST = (2, 8), (2, 9)  # the releases of torch_xla that amp_nb knows
TORCHVISION_OFFSET = 15  # torch 2.9 goes with torchvision 0.24


def is_installed() -> bool:
    return sys.modules.get("torch_xla") is not None or find_spec("torch_xla") is not None


def has_libtpu() -> bool:
    if os.environ.get("TPU_LIBRARY_PATH") or find_spec("libtpu") is not None:
        return True
    spec = find_spec("torch_xla")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "lib" / "libtpu.so").is_file())


def _release(version: str | None) -> tuple[int, int] | None:
    numbers = re.match(r"([0-9]+)\.([0-9]+)", version or "")
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def cure(versions: Mapping[str, str], tpu: bool) -> str:
    """Install a matching pair, keeping as much as can be kept."""
    torch, xla = _release(versions.get("torch")), _release(versions.get("torch_xla"))
    if torch and OLDEST <= torch <= NEWEST:
        major, minor = torch
    else:
        major, minor = xla if xla and xla >= OLDEST else NEWEST
    packages = [] if torch == (major, minor) else [f"torch=={major}.{minor}.0"]
    if packages and "torchvision" in versions:
        packages.append(f"torchvision==0.{minor + TORCHVISION_OFFSET}.0")
    wanted = versions["torch_xla"].partition("+")[0] if xla == (major, minor) else f"{major}.{minor}.0"
    packages.append(f'"torch_xla[tpu]=={wanted}"' if tpu else f"torch_xla=={wanted}")
    return (
        f"Add --device cpu to do without it, or restart the kernel after: %pip install {' '.join(packages)}"
    )


def missing_message(versions: Mapping[str, str], tpu: bool) -> str:
    return f"{'This TPU' if tpu else 'The xla device'} needs torch_xla, which is not installed. {cure(versions, tpu)}"


def problem(versions: Mapping[str, str], tpu: bool) -> str | None:
    """What would keep torch_xla from starting, found without importing it."""
    if not is_installed():
        return missing_message(versions, tpu)
    torch, xla = _release(versions.get("torch")), _release(versions.get("torch_xla"))
    if torch and xla and torch != xla and not sys.modules.get("torch_xla"):
        return (
            f"torch_xla {versions['torch_xla']} works only with torch {xla[0]}.{xla[1]}, "
            f"and this is torch {versions['torch']}. {cure(versions, tpu)}"
        )
    if tpu and not has_libtpu():
        return f"torch_xla reaches a TPU through libtpu, which is not installed. {cure(versions, tpu)}"
    return None


def import_failure(error: Exception, versions: Mapping[str, str], tpu: bool) -> str:
    if "undefined symbol" in str(error):
        line = cure(versions, tpu).replace("pip install", "pip install --force-reinstall")
        return f"This torch_xla was built for another torch than {versions.get('torch')}. {line}"
    return f"torch_xla could not be imported ({str(error)[:200]}). {cure(versions, tpu)}"
