"""Tells the user's own code from that of Python, a library or amp_nb."""

import os
import sysconfig

import torch

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = {sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")}
_LIBRARIES = (PACKAGE, torch.__path__[0] + os.sep, *_INSTALLED, "<frozen", "<eval_with")


def is_users_file(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and "-packages" + os.sep not in filename
