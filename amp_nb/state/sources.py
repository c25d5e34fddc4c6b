"""Tells the user's own code from that of Python, a library or amp_nb, and walks it."""

import dis
import os
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

import torch

from amp_nb.compat.stack import PACKAGE

_INSTALLED = {sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")}
_LIBRARIES = (PACKAGE, torch.__path__[0] + os.sep, *_INSTALLED, "<frozen", "<eval_with")


def is_users_file(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and "-packages" + os.sep not in filename


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


@lru_cache(maxsize=1024)
def variables_in(code: CodeType) -> tuple[tuple[str, bool], ...]:
    """The first read and the first assignment of each global variable, in order, and whether it assigns.

    `self.x` is no use of the notebook's `x`.
    """
    instructions = (each for part in codes_in(code) for each in dis.get_instructions(part))
    uses = (each for each in instructions if each.opname.endswith(("_GLOBAL", "_GLOBALS", "_NAME")))
    pairs = ((each.argval, each.opname.startswith("STORE")) for each in uses if each.opname != "IMPORT_NAME")
    return tuple(dict.fromkeys(pairs))


def free_variables(code: CodeType) -> list[str]:
    """Those that it reads before it has assigned them."""
    is_assigned_first = dict(reversed(variables_in(code)))
    return [
        name for name in dict(variables_in(code)) if not (is_assigned_first[name] or name.startswith("__"))
    ]
