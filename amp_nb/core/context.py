"""What the parts of one run share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from threading import Thread, get_ident
from typing import Any, ClassVar, TypeVar

import torch

from amp_nb.backends.base import Backend
from amp_nb.compat.features import Feature
from amp_nb.compat.function_modes import CellMode
from amp_nb.compat.patches import Patching
from amp_nb.core.events import Events
from amp_nb.spec.findings import Findings
from amp_nb.spec.plan import Plan
from amp_nb.spec.report import Cure
from amp_nb.state.cells import Cell
from amp_nb.state.models import Models

Shared = TypeVar("Shared")
# wrapper(module, args, kwargs, proceed) returns the output that proceed(module, args, kwargs) computes.
Proceed = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]
Wrapper = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any], Proceed], Any]


class Chain:
    """Wrappers around module calls, composed when they change so that an empty chain costs nothing."""

    def __init__(self) -> None:
        self._wrappers: list[Wrapper] = []
        self.last: Proceed = _not_installed  # what the innermost wrapper calls
        self.call: Proceed | None = None  # None while there is no wrapper

    def end_with(self, proceed: Proceed) -> None:
        self.last = proceed
        self._compose()

    def add(self, wrapper: Wrapper, innermost: bool = False) -> None:
        if wrapper not in self._wrappers:
            self._wrappers.insert(0 if innermost else len(self._wrappers), wrapper)
            self._compose()

    def discard(self, wrapper: Wrapper) -> None:
        if wrapper in self._wrappers:
            self._wrappers.remove(wrapper)
            self._compose()

    def _compose(self) -> None:
        call: Proceed | None = self.last if self._wrappers else None
        for wrapper in self._wrappers:
            call = call and _bound(wrapper, call)
        self.call = call


def _not_installed(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


def _bound(wrapper: Wrapper, proceed: Proceed) -> Proceed:
    def call(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return wrapper(module, args, kwargs, proceed)

    return call


@dataclass(eq=False)
class Context:
    plan: Plan
    backend: Backend
    cell: Cell
    models: Models
    findings: Findings
    debug: bool = False  # whether every step is checked
    events: Events = field(default_factory=Events)
    # Both run inside autocast, also when a checkpoint recomputes, and not in compiled code.
    around_outermost: Chain = field(default_factory=Chain)
    around_every_module: Chain = field(default_factory=Chain)
    cell_mode: CellMode | None = None  # sees the ops outside models, and is suspended elsewhere to save time
    details: dict[str, Any] = field(default_factory=dict)  # becomes Report.details
    cures: list[Cure] = field(default_factory=list)  # any part that applies one appends it
    _shared: dict[object, Any] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)  # further rows of the summary, by label
    observed: set[tuple[str, str]] = field(default_factory=set)  # the (device, dtype) pairs that computed
    thread: int = field(default_factory=get_ident)  # the cell's; a decorated step may move to another
    older_threads: set[Thread] = field(default_factory=set)  # those that were running as the run started
    steps: int = 0  # finished so far, of the kind that the report counts
    own_work: bool = False  # true while amp_nb computes something that is no part of the cell
    loss_scale: float | None = None  # the scale in use, once a backward pass was scaled

    @cached_property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.plan.dtype)

    def shared(self, kind: Callable[["Context"], Shared]) -> Shared:
        """The run's one instance of a class that several parts use, made on first use."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return self._shared[kind]

    def share(self, kind: type[Shared], instance: Shared) -> None:
        """Have `shared(kind)` give this instance of a subclass."""
        self._shared[kind] = instance

    @contextmanager
    def working(self) -> Iterator[None]:
        """What is computed inside is amp_nb's own work, which the probes ignore."""
        before, self.own_work = self.own_work, True
        try:
            yield
        finally:
            self.own_work = before


class Part(Patching):
    """One job of a run. Its `patches` are in place while the run is active.

    A decorated function starts and stops the same parts on every call.
    """

    needs: ClassVar[tuple[Feature, ...]] = ()  # a run leaves the part out on a torch that lacks one

    def __init__(self, run: Context) -> None:
        self.run = run

    def install(self, stack: ExitStack) -> None:
        """Change anything else in torch. `stack` undoes it when the run stops, and while a nested run is active."""

    def restore(self) -> None:
        """The run stops, however it ended: put the user's objects back."""

    def hand_over(self) -> None:
        """A run inside this one needs the user's models as they were."""

    def conclude(self, error: BaseException | None) -> None:
        """Draw conclusions for a final report. Nothing is patched by now."""

    def report(self) -> dict[str, Any]:
        """Fields of the final Report."""
        return self.frame()

    def frame(self) -> dict[str, Any]:
        """Fields of a live frame. It is called inside the user's loop: be quick, and wait for nothing."""
        return {}

    def revise(self, fields: dict[str, Any]) -> None:
        """Correct, in place, the fields that all parts gave."""
