"""Replaces the functions that write files, under every name that a module knows them by.

Patching `os.remove` alone would miss `from os import remove`, and the `open` that IPython gives a notebook.
"""

import functools
import pathlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import MethodType, ModuleType
from typing import Any

from amp_nb.comparison.files.writers import WRITERS, Changes, import_late_writers
from amp_nb.compat.patches import Setting

# Python's own import system calls these, to write bytecode caches.
_LEFT_ALONE = ("_io", "posix", "nt")
Intercept = Callable[[Callable[..., Any], Changes, tuple[Any, ...], dict[str, Any]], Any]
_REPLACED = Setting(
    "open, torch.save and the other functions that change files, under compare and tune",
    lambda: [place for each in WRITERS if (place := each.place()) and isinstance(getattr(*place), StandIn)],
)


class StandIn:
    """It can outlive a comparison, as a default argument for one, and then only passes calls on."""

    def __init__(self, original: Callable[..., Any], changes: Changes, intercept: Intercept) -> None:
        functools.update_wrapper(self, original)
        self.original, self.changes = original, changes
        self.intercept: Intercept | None = intercept

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self.intercept is None:
            return self.original(*args, **kwargs)
        return self.intercept(self.original, self.changes, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        binds = instance is not None and hasattr(self.original, "__get__")  # a built-in function does not
        return MethodType(self, instance) if binds else self


def install(stack: ExitStack, intercept: Intercept, namespaces: Iterable[dict[str, Any]]) -> None:
    import_late_writers()
    stand_ins: dict[int, StandIn] = {}
    # On Python 3.10, pathlib keeps its own references in a class.
    classes = [vars(pathlib)["_NormalAccessor"]] if "_NormalAccessor" in vars(pathlib) else []
    for writer in WRITERS:
        if place := writer.place():
            original = getattr(*place)
            stand_ins[id(original)] = StandIn(original, writer.changes, intercept)
            classes += [place[0]] if isinstance(place[0], type) else []
    namespaces = list(namespaces)
    stack.callback(_remove, list(stand_ins.values()), namespaces, classes)
    _swap(stand_ins, namespaces, classes)


def _remove(stand_ins: list[StandIn], namespaces: list[dict[str, Any]], classes: list[type]) -> None:
    """The modules are searched afresh, as one that a trial imported has picked up stand-ins too."""
    for each in stand_ins:
        each.intercept = None
    _swap({id(each): each.original for each in stand_ins}, namespaces, classes)


def _swap(new_by_id: dict[int, Any], namespaces: list[dict[str, Any]], classes: list[type]) -> None:
    for namespace in (*_module_namespaces(), *namespaces):
        if not new_by_id.keys().isdisjoint(map(id, list(namespace.values()))):
            namespace.update({k: new_by_id[id(v)] for k, v in list(namespace.items()) if id(v) in new_by_id})
    for kind in classes:
        for name, value in list(vars(kind).items()):
            if id(value) in new_by_id:
                setattr(kind, name, new_by_id[id(value)])


def _module_namespaces() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in _LEFT_ALONE:
            yield object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load
