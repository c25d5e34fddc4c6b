"""Which of the kernel's variables a cell needs, and which objects they hold."""

import dis
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from amp_nb.state.reach import held_by_builtin, is_atom
from amp_nb.state.sources import codes_in

_OWNED_BY_THE_SHELL = {"get_ipython", "exit", "quit", "In", "Out"}
_HEAP_TYPE = 1 << 9  # a type's flags: written in Python, or at least not built in


def _names(code: CodeType, *operations: str) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname in operations]


def has_plain_state(value: object) -> bool:
    """Whether its attributes are all there is to it, so that setting them brings it up to date."""
    if isinstance(value, nn.Module | Optimizer):
        return not isinstance(value, torch.jit.ScriptModule)
    kind: Any = type(value)
    custom = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return (
        kind.__dictoffset__ != 0
        and all(getattr(kind, name, None) is getattr(object, name, None) for name in custom)
        and all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in kind.__mro__[:-1])
        and not isinstance(value, type)
    )


@dataclass
class Needs:
    """What has to travel with a cell."""

    variables: dict[str, Any] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)  # the cell assigns these before it reads them
    objects: list[Any] = field(default_factory=list)  # all that the variables hold, each once
    words: set[str] = field(default_factory=set)  # every name and attribute in the code that may run
    filenames: set[str] = field(default_factory=set)

    def submodules(self) -> list[str]:
        """Those that `import package.module` loaded here, and that the code reaches as attributes."""
        packages = {each.__name__ for each in self.variables.values() if isinstance(each, ModuleType)}
        return [
            name
            for name in list(sys.modules)
            for package in packages
            if name.startswith(f"{package}.") and self.words.issuperset(name[len(package) + 1 :].split("."))
        ]


def find_needs(code: CodeType, namespace: Mapping[str, Any], without: frozenset[str] = frozenset()) -> Needs:
    needs = Needs()
    read_first: dict[str, bool] = {}
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME", "STORE_NAME", "STORE_GLOBAL"):
            read_first.setdefault(each.argval, not each.opname.startswith("STORE"))
    needs.optional = {name for name, is_read in read_first.items() if not is_read}
    pending: list[Any] = [code]
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        # A worker numbers its GPU differently, so a device has to come back as the kernel's own object.
        if (is_atom(value) and type(value) is not torch.device) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, CodeType):
            for inner in codes_in(value):
                needs.words.update(inner.co_names)
                needs.filenames.add(inner.co_filename)
                for name in _names(inner, "LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME"):
                    if name in namespace and name not in _OWNED_BY_THE_SHELL | without and name[:2] != "__":
                        needs.variables[name] = namespace[name]
                        pending.append(namespace[name])
        else:
            needs.objects += [] if type(value) is tuple else [value]
            pending += _held_by(value, namespace)
    return needs


def _held_by_function(function: FunctionType, namespace: Mapping[str, Any]) -> list[Any]:
    """A library's function is imported on the other side, so only the notebook's own are opened."""
    wrapped = [function.__wrapped__] if hasattr(function, "__wrapped__") else []
    if function.__globals__ is not namespace:
        return [each for each in wrapped if getattr(each, "__globals__", None) is namespace]
    closed_over = [each for cell in function.__closure__ or () for each in held_by_builtin(cell)]
    return [function.__code__, *wrapped, *(function.__defaults__ or ()), *closed_over]


def _held_by_class(kind: type) -> list[Any]:
    if kind.__module__ != "__main__":
        return []
    members = [getattr(each, "__func__", getattr(each, "fget", each)) for each in vars(kind).values()]
    return [*kind.__bases__, *(each for each in members if isinstance(each, FunctionType))]


def _held_by(value: Any, namespace: Mapping[str, Any]) -> list[Any]:
    if isinstance(value, Tensor):
        return []
    if isinstance(value, FunctionType):
        return _held_by_function(value, namespace)
    if isinstance(value, type):
        return _held_by_class(value)
    own_class = [type(value)] if type(value).__module__ == "__main__" else []
    keys = value.keys() if isinstance(value, dict) else ()
    state = attributes(value).values() if has_plain_state(value) else ()
    return [*own_class, *keys, *held_by_builtin(value), *state]


def attributes(value: Any) -> dict[str, Any]:
    """Those that travel."""
    if isinstance(value, nn.Module) and not is_parametrized(value):
        state = value.__getstate__()
        if isinstance(state, dict):
            return dict(state)
    state = dict(vars(value))
    if isinstance(value, Optimizer):
        state.pop("step", None)  # a scheduler's patch, which holds a weak reference
    return state
