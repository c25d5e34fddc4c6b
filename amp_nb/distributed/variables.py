"""Which of the kernel's variables a cell needs, and which objects they hold."""

import dis
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from amp_nb.state.sources import codes_in

ATOMS = (str, bytes, int, float, complex, type(None), range, ModuleType)
_OWNED_BY_THE_SHELL = {"get_ipython", "exit", "quit", "In", "Out"}
_HEAP_TYPE = 1 << 9  # a type's flags: written in Python, or at least not built in


def _names(code: CodeType, *operations: str) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname in operations]


def has_plain_state(value: object) -> bool:
    """Whether its attributes are all there is to it, so that setting them brings it up to date."""
    if isinstance(value, nn.Module | Optimizer):
        return type(value).__module__ != "torch.jit._script"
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
        if issubclass(type(value), ATOMS) or id(value) in seen:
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


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def _held_by(value: Any, namespace: Mapping[str, Any]) -> list[Any]:
    if isinstance(value, Tensor):
        return []
    if isinstance(value, FunctionType):
        wrapped = [value.__wrapped__] if hasattr(value, "__wrapped__") else []
        if value.__globals__ is namespace:
            return [value.__code__, *wrapped, *(value.__defaults__ or ()), *_closed_over(value)]
        return [each for each in wrapped if getattr(each, "__globals__", None) is namespace]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, type):
        if value.__module__ != "__main__":
            return []
        members = [getattr(each, "__func__", getattr(each, "fget", each)) for each in vars(value).values()]
        return [*value.__bases__, *(each for each in members if isinstance(each, FunctionType))]
    own_class = [type(value)] if type(value).__module__ == "__main__" else []
    if isinstance(value, dict):
        return [*own_class, *value.keys(), *value.values()]
    if isinstance(value, list | tuple | set | deque):
        return [*own_class, *value]
    return [*own_class, *attributes(value).values()] if has_plain_state(value) else own_class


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
