"""Replaces an attribute for the length of a run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

Owner = TypeVar("Owner")
_INHERITED = object()
_keepers: list[object] = []
_idle: set["Patch[Any]"] = set()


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
        while _idle and not _keepers:
            patch = _idle.pop()
            if patch.owner is None:
                patch.take_out()


class Patch(Generic[Owner]):
    """One attribute of torch and its stand-in, which passes calls through whenever `owner` is None.

    A stand-in is a module-level function because it can outlive a run: torch.compile keeps a model's bound
    `__call__`, and another library may patch over it.
    """

    def __init__(self, target: object, name: str) -> None:
        self.target, self.name = target, name
        self.original: Any = getattr(target, name)
        self.owner: Owner | None = None
        self._stand_in: Any = None
        self._replaced: Any = _INHERITED
        self._patched_over: Any = None

    def stand_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # TorchScript and inspect.signature look through __wrapped__.
        function.__name__, function.__doc__ = self.name, self.original.__doc__
        function.__dict__["__wrapped__"] = self.original
        self._stand_in = function
        return function

    def install(self, stack: ExitStack, owner: Owner) -> None:
        current = getattr(self.target, self.name)
        stack.callback(self._remove)
        self.owner = owner
        if current is self._stand_in or current is self._patched_over:
            return  # already in the chain of calls: going on top as well would loop
        self.original, self._patched_over = current, None
        self._replaced = vars(self.target).get(self.name, _INHERITED)
        setattr(self.target, self.name, self._stand_in)

    def _remove(self) -> None:
        self.owner = None
        if _keepers:
            _idle.add(self)
        else:
            self.take_out()

    def take_out(self) -> None:
        current = getattr(self.target, self.name)
        if current is not self._stand_in:
            self._patched_over = None if current is self.original else current
        elif self._replaced is _INHERITED:
            delattr(self.target, self.name)
        else:
            setattr(self.target, self.name, self._replaced)
