"""Replaces an attribute for the length of a run."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

Owner = TypeVar("Owner")
_INHERITED = object()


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
        function.__doc__ = self.original.__doc__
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
        current = getattr(self.target, self.name)
        if current is not self._stand_in:
            self._patched_over = None if current is self.original else current
        elif self._replaced is _INHERITED:
            delattr(self.target, self.name)
        else:
            setattr(self.target, self.name, self._replaced)
