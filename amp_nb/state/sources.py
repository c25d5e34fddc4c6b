"""Tells the user's own code from that of Python, a library or amp_nb, and walks it."""

import os
import sysconfig
from collections.abc import Iterator
from types import CodeType

import torch

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = {sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")}
_LIBRARIES = (PACKAGE, torch.__path__[0] + os.sep, *_INSTALLED, "<frozen", "<eval_with")


def is_users_file(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and "-packages" + os.sep not in filename


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)
