"""Whether a cell means XLA on a host with no TPU, where an installed torch_xla alone must change nothing."""

import ast
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

from amp_nb.backends.xla.install import is_installed

_IMPORT = re.compile(r"(?m)(^|;)\s*(import [\w., ]*|from )torch_xla\b")
_XLA_DEVICE = re.compile(r"xla(:[0-9]+)?")


def cell_uses_xla(variables: Mapping[str, object], source: str) -> bool:
    if sys.modules.get("torch_xla") is None and not (
        _IMPORT.search(source) and os.environ.get("PJRT_DEVICE") and is_installed()
    ):
        return False
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        nodes = []
    if any(map(_asks_for_xla, nodes)):
        return True
    places = {name: place for name, value in list(variables.items()) if (place := _device_type(value))}
    named = {node.id for node in nodes if isinstance(node, ast.Name)} & places.keys()
    if any(places[name] == "xla" for name in named):
        return True
    # The cell may reach its model through a function or a trainer, unless it names one that sits elsewhere.
    models = {name for name in places if isinstance(variables[name], torch.nn.Module)}
    return not named & models and any(places[name] == "xla" for name in models if not name.startswith("_"))


def _asks_for_xla(node: ast.AST) -> bool:
    """Whether the device is passed, assigned or fetched here. Comparing with its name asks for nothing."""
    if isinstance(node, ast.Assign) or (isinstance(node, ast.keyword) and node.arg == "device"):
        return _names_xla(node.value)
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", None) in ("to", "device") and any(map(_names_xla, node.args))
    if isinstance(node, ast.Attribute):
        of_torch_xla = isinstance(node.value, ast.Name) and node.value.id in ("torch_xla", "xla")
        return node.attr == "xla_device" or (node.attr == "device" and of_torch_xla)
    return False


def _names_xla(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and _XLA_DEVICE.fullmatch(str(node.value)) is not None


def _device_type(value: Any) -> str | None:
    kind = type(value)  # rather than isinstance, which would wake a lazy proxy
    if issubclass(kind, torch.nn.Module):
        weight = next(value.parameters(), None)
        return None if weight is None else weight.device.type
    if issubclass(kind, torch.Tensor):
        return value.device.type
    if kind is str and len(value) < 10 and _XLA_DEVICE.fullmatch(value):
        return "xla"
    return value.type if kind is torch.device else None
