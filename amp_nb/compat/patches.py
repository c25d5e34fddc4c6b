"""The way to replace a function of torch.

The test that a run leaves nothing behind, and the list in docs/architecture.md, both read `REGISTRY`.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any, Generic, TypeVar

from torch.compiler import is_dynamo_compiling

from amp_nb.compat.compiler import never_compiled, transparent
from amp_nb.compat.features import Missing

Owner = TypeVar("Owner")
Method = TypeVar("Method", bound=Callable[..., Any])
REGISTRY: "weakref.WeakSet[Patch[Any]]" = weakref.WeakSet()
_INHERITED = object()
_keepers: list[object] = []
_placed: list["Patch[Any]"] = []  # oldest first


@contextmanager
def kept_in_place() -> Iterator[None]:
    """Leave stand-ins in place, idle, between runs.

    Changing a class empties Python's caches for all its subclasses, and from 3.13 a class that is changed a
    thousand times is never cached again.
    """
    _keepers.append(None)
    try:
        yield
    finally:
        _keepers.pop()
        if not _keepers:
            for patch in _placed[::-1]:
                if patch.owner is None:
                    patch.take_out()


class Patch(Generic[Owner]):
    """One attribute of torch and its stand-in, which passes calls through whenever `owner` is None.

    A stand-in belongs to no run, because it can outlive one: torch.compile keeps a model's bound
    `__call__`, and another library may patch over it. Several may lie on one attribute, and leave in any order.
    """

    def __init__(self, target: object, name: str) -> None:
        self.target, self.name = target, name
        self.original: Any = getattr(target, name, Missing(self.label))
        self.owner: Owner | None = None
        self._stand_in: Any = None
        self._replaced: Any = _INHERITED
        self._patched_over: Any = None
        self.is_placed = False
        REGISTRY.add(self)

    @property
    def label(self) -> str:
        target = self.target if isinstance(self.target, type | ModuleType) else type(self.target)
        return f"{target.__name__}.{self.name}"

    def stand_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # TorchScript and inspect.signature look through __wrapped__.
        function.__name__, function.__doc__ = self.name, self.original.__doc__
        function.__dict__["__wrapped__"] = self.original
        self._stand_in = function
        return function

    def install(self, stack: ExitStack, owner: Owner) -> None:
        stack.callback(self.remove)
        self.place(owner)

    def place(self, owner: Owner) -> None:
        """`install` for a caller that calls `remove` itself."""
        self.owner = owner
        if self.is_placed and getattr(self.target, self.name) is not self.original:
            return
        if isinstance(self.original, Missing):
            self.original()
        current = getattr(self.target, self.name)
        self.is_placed = True
        if self not in _placed:
            _placed.append(self)
        if current is self._stand_in or current is self._patched_over:
            return  # already in the chain of calls: going on top as well would loop
        self.original, self._patched_over = current, None
        self._replaced = vars(self.target).get(self.name, _INHERITED)
        setattr(self.target, self.name, self._stand_in)

    def remove(self) -> None:
        self.owner = None
        if not _keepers:
            self.take_out()

    def _lies_under(self, other: "Patch[Any]") -> bool:
        return other is not self and other.original is self._stand_in

    def take_out(self) -> None:
        if not self.is_placed:
            return
        current = getattr(self.target, self.name)
        above = current is not self._stand_in and next(filter(self._lies_under, _placed), None)
        if above:
            above.original, above._replaced = self.original, self._replaced
        elif current is not self._stand_in:
            self._patched_over = None if current is self.original else current
        elif self._replaced is _INHERITED:
            delattr(self.target, self.name)
        else:
            setattr(self.target, self.name, self._replaced)
        self.is_placed = False
        if self in _placed:
            _placed.remove(self)


class Patching:
    """An object whose methods stand in for functions of torch. Mark them with `@instead_of` or `@before`."""

    patches: Sequence[Patch[Any]] = ()

    def __init_subclass__(cls) -> None:
        marked = (patch for each in vars(cls).values() for patch in getattr(each, "stands_in_for", ()))
        cls.patches = (*cls.patches, *marked)

    def install_patches(self, stack: ExitStack) -> None:
        for patch in self.patches:
            patch.install(stack, self)


def method_patch(
    target: object, name: str, method: Callable[..., Any], traceable: bool = False
) -> Patch[Any]:
    """A call becomes `method(owner, original, *args, **kwargs)`, and so ends a graph of torch.compile's.

    If it is `traceable`, the compiler traces the original instead, and the method is not called.
    """
    patch: Patch[Any] = Patch(target, name)

    def breaks_graph(*args: Any, **kwargs: Any) -> Any:
        if patch.owner is None:
            return patch.original(*args, **kwargs)
        return method(patch.owner, patch.original, *args, **kwargs)

    def keeps_graph(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or patch.owner is None:
            return patch.original(*args, **kwargs)
        return method(patch.owner, patch.original, *args, **kwargs)

    transparent(method)
    patch.stand_in(transparent(keeps_graph) if traceable else never_compiled(breaks_graph))
    return patch


library_patch = cache(method_patch)  # for a class that exists only once the cell has imported its library


def instead_of(target: object, *names: str, traceable: bool = False) -> Callable[[Method], Method]:
    """The method is called in place of these functions, with the original and then the call's arguments."""
    return lambda method: _marked(method, [method_patch(target, name, method, traceable) for name in names])


def before(target: object, *names: str) -> Callable[[Method], Method]:
    """The method is called with the arguments of each call of these functions, except in a compiled graph."""

    def mark(method: Method) -> Method:
        def tell(owner: object, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            method(owner, *args, **kwargs)
            return original(*args, **kwargs)

        return _marked(never_compiled(method), [method_patch(target, x, tell, traceable=True) for x in names])

    return mark


def _marked(method: Method, patches: list[Patch[Any]]) -> Method:
    vars(method).setdefault("stands_in_for", []).extend(patches)
    return method
