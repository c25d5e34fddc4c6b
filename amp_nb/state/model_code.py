"""Tells from a cell's code whether it will run a model or train a tensor, before it has done either."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.state.cells import Cell, covered_source
from amp_nb.state.sources import codes_in, is_users_file

# Names that build, load or train a model which no variable holds yet.
_MODEL_NAMES = {
    "backward",
    "autograd",
    "optim",
    "from_pretrained",
    "pipeline",
    "Module",
    "Sequential",
    "eval",
}
_LAYERS = ("Linear", "Conv", "Embedding", "LSTM", "GRU", "RNN", "Transformer", "Multihead", "Parameter")
_MAX_NAMES = 2000


@lru_cache(maxsize=16)
def _names_in(source: str) -> tuple[str, ...]:
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(source)))
    except (SyntaxError, ValueError, RecursionError):
        return ()
    names = (getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes)
    return tuple(dict.fromkeys(filter(None, names)))


def _is_model(value: Any) -> bool:
    kind = type(value)  # isinstance would wake a lazy proxy
    if issubclass(kind, nn.Module):
        return next(value.parameters(), None) is not None
    return issubclass(kind, Optimizer) or (issubclass(kind, Tensor) and value.requires_grad and value.is_leaf)


def _holds_model(value: Any) -> bool:
    """A model, the user's class of one, or an object such as a trainer or a pipeline that has one."""
    if issubclass(type(value), type):
        return issubclass(value, nn.Module) and value.__module__ == "__main__"
    members = inspect.getattr_static(value, "__dict__", None) is not None and not inspect.ismodule(value)
    return _is_model(value) or (members and any(map(_is_model, list(vars(value).values()))))


def may_run_a_model(cell: Cell) -> bool:
    """Follows the names in the cell, and in the user's functions that it names."""
    variables: Mapping[str, Any] = cell.variables()
    names = list(_names_in(covered_source(cell)))
    seen = set(names)
    for name in names:
        value = variables.get(name)
        if name in _MODEL_NAMES or name.startswith(_LAYERS) or _holds_model(value):
            return True
        code = getattr(inspect.unwrap(value), "__code__", None) if type(value) is FunctionType else None
        if code is not None and is_users_file(code.co_filename) and len(names) < _MAX_NAMES:
            inner = {each for nested in codes_in(code) for each in nested.co_names} - seen
            seen |= inner
            names += inner
    return False
