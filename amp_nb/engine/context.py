"""What the parts of one run share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from amp_nb.backends.base import Backend
from amp_nb.engine.models import Models
from amp_nb.findings import Findings
from amp_nb.plan import Plan

# wrapper(module, args, kwargs, proceed) returns the output that proceed(module, args, kwargs) computes.
Proceed = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]
Wrapper = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any], Proceed], Any]


class Event(list[Callable[..., None]]):
    """The listeners to one event. A listener may remove itself while it is called.

    Code that runs in every step loops over a copy itself, which saves a call.
    """

    def __call__(self, *args: Any) -> None:
        __tracebackhide__ = True
        if self:
            for listener in tuple(self):
                listener(*args)

    def discard(self, listener: Callable[..., None]) -> None:
        if listener in self:
            self.remove(listener)


class Events:
    def __init__(self) -> None:
        self.model = Event()  # (module, Model): before its first outermost call of this run
        self.forward = Event()  # (module, args, kwargs): before an outermost call of a module with weights
        self.mode = Event()  # (module): it is called with another training flag or grad mode than last time
        self.forward_done = Event()  # (module, output)
        self.backward = Event()  # (BackwardCall): before a backward pass, but not one inside another
        self.backward_done = Event()  # (BackwardCall): gradients are true again
        self.overflow = Event()  # (): a scaled backward pass gave non-finite gradients, now zeroed
        self.update = Event()  # (optimizer): before its step changes weights, after any closure
        self.update_done = Event()  # (optimizer, skipped)
        self.fetch = Event()  # (): a DataLoader starts, or is asked for a batch
        self.fetch_done = Event()  # ()
        self.step_ending = Event()  # (): an iteration is about to be timed; a lazy device finishes it here
        self.step = Event()  # (kind, count): an iteration ended; kind is update, backward or forward
        self.loss = Event()  # (step, value): a step's loss arrived, on an accelerator some steps late
        self.op = Event()  # (op, args, kwargs, result): an op ran, in the set-up or a sampled step only
        self.tick = Event()  # (): a few times a second, on the cell's thread, outside forward and backward


@dataclass(frozen=True)
class Cell:
    """The code that a run covers."""

    variables: Callable[[], Mapping[str, Any]] = dict
    source: str = ""
    filename: str = ""  # as in tracebacks
    digest: str | None = None


class Chain:
    """Wrappers around module calls, composed when they change so that an empty chain costs nothing."""

    def __init__(self) -> None:
        self._wrappers: list[Wrapper] = []
        self._last: Proceed | None = None
        self.call: Proceed | None = None  # None while there is no wrapper

    def end_with(self, proceed: Proceed) -> None:
        self._last = proceed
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
        call = self._last if self._wrappers else None
        for wrapper in self._wrappers:
            call = call and _bound(wrapper, call)
        self.call = call


def _bound(wrapper: Wrapper, proceed: Proceed) -> Proceed:
    def call(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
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
    details: dict[str, Any] = field(default_factory=dict)  # becomes Report.details
    observed: set[tuple[str, str]] = field(default_factory=set)  # the (device, dtype) pairs that computed
    # Set during an optimizer step. Call it to clean up in case that step raised, as torch then calls no hook.
    recover: Callable[[], None] | None = None
    steps: int = 0  # finished so far, of the kind that the report counts
    untimed: bool = False  # set it to leave the current step out of the timing
    own_work: bool = False  # true while amp_nb computes something that is no part of the cell
    skip_update: bool = False  # a listener to events.update sets it to cancel that optimizer step
    repacks_saved_tensors: bool = False  # the cell uses saved-tensor hooks, so reading a graph has effects
    converted_weights: bool = False  # whether any model's have been
    loss_scale: float | None = None  # the scale in use, once a backward pass was scaled
    unscaled_loss: torch.Tensor | None = None  # what the cell gave its own GradScaler

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.plan.dtype)

    @contextmanager
    def working(self) -> Iterator[None]:
        """What is computed inside is amp_nb's own work, which the probes ignore."""
        before, self.own_work = self.own_work, True
        try:
            yield
        finally:
            self.own_work = before


class Part:
    """One job of a run. A decorated function starts and stops the same parts on every call."""

    def __init__(self, run: Context) -> None:
        self.run = run

    def install(self, stack: ExitStack) -> None:
        """Patch torch. `stack` undoes it when the run stops, and while a nested run is active."""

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
