"""Where this process runs, and with which versions."""

import os
import platform
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

PACKAGES = ("torch", "torchvision", "torch_xla", "libtpu", "torch_tpu", "torchao", "ipython", "ipywidgets")


def ipython_shell() -> Any:
    """The running shell, if there is one. Never imports IPython."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def detect_host(environ: Mapping[str, str] = os.environ) -> str:
    # Kaggle first: its images are built on Colab's.
    if "KAGGLE_KERNEL_RUN_TYPE" in environ:
        return "kaggle"
    if "google.colab" in sys.modules or "COLAB_RELEASE_TAG" in environ:
        return "colab"
    return "jupyter" if hasattr(ipython_shell(), "kernel") else "terminal"


@cache
def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
