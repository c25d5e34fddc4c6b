"""The registry of everything that a run changes in torch and the process, and the way to replace a function.

The test that a run leaves nothing behind, and the list in docs/architecture.md, are both made from `REGISTRY`.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any, Generic, TypeVar

from amp_nb.compat.features import Missing

Owner = TypeVar("Owner")
REGISTRY: "weakref.WeakSet[Patch[Any] | Setting]" = weakref.WeakSet()
_INHERITED = object()
_keepers: list[object] = []
_placed: list["Patch[Any]"] = []  # oldest first


def _declaring_module() -> str:
    """The module that is making a Patch or a Setting."""
    frame = sys._getframe(2)
    return frame.f_globals["__name__"]


class Setting:
    """Registers a change that replaces no function: a flag, a hook or a kernel. Keep it in a module's variable.

    `read()` gives its state, which must be the same after a run as it was before.
    """

    def __init__(self, label: str, read: Callable[[], object]) -> None:
        self.label, self.read, self.module = label, read, _declaring_module()
        REGISTRY.add(self)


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


class UndoStack(ExitStack):
    """The ExitStack that parts install into. A decorated step fills and empties it on every call, so it is lean.

    Stand-ins leave first, and then the callbacks run, the last first. None of them sees or swallows an error.
    """

    def __init__(self) -> None:
        super().__init__()
        self.patches: list[Patch[Any]] = []
        self._calls: list[tuple[Callable[..., object], tuple[object, ...], dict[str, object]]] = []

    def place(self, stand_ins: Iterable[tuple["Patch[Any]", object]]) -> None:
        """Install each patch for its owner."""
        for patch, owner in stand_ins:
            self.patches.append(patch)
            if patch.is_placed and getattr(patch.target, patch.name) is not patch.original:
                patch.owner = owner
            else:
                patch.place(owner)

    def callback(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._calls.append((function, args, kwargs))
        return function

    def enter_context(self, manager: AbstractContextManager[Any]) -> Any:
        entered = manager.__enter__()
        self._calls.append((manager.__exit__, (None, None, None), {}))
        return entered

    def push(self, exit: Any) -> Any:
        self._calls.append((getattr(exit, "__exit__", exit), (None, None, None), {}))
        return exit

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        patches, self.patches = self.patches, []
        try:
            for patch in patches:
                patch.owner = None
            for patch in () if _keepers else reversed(patches):
                patch.take_out()
            while self._calls:
                function, args, kwargs = self._calls.pop()
                function(*args, **kwargs)
        except BaseException:
            self.close()
            raise


class Patch(Generic[Owner]):
    """One attribute of torch and its stand-in, which passes calls through whenever `owner` is None.

    A stand-in is a module-level function because it can outlive a run: torch.compile keeps a model's bound
    `__call__`, and another library may patch over it. Several may lie on one attribute, and leave in any order.
    """

    def __init__(self, target: object, name: str) -> None:
        self.target, self.name, self.module = target, name, _declaring_module()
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

    def read(self) -> bool:
        """Whether the stand-in is in place."""
        return getattr(self.target, self.name, _INHERITED) is self._stand_in

    def stand_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # TorchScript and inspect.signature look through __wrapped__.
        function.__name__, function.__doc__ = self.name, self.original.__doc__
        function.__dict__["__wrapped__"] = self.original
        self._stand_in = function
        return function

    def install(self, stack: ExitStack, owner: Owner) -> None:
        if type(stack) is UndoStack:
            stack.patches.append(self)
        else:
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
