"""What happens in a run, as events that its parts listen to. amp_nb's own calls of a model raise none."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, Generic, Literal, ParamSpec

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_nb.compat.autograd import BackwardCall
from amp_nb.state.models import Model

Arguments = ParamSpec("Arguments")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# A loop is counted by its optimizer steps, without those by its backward passes, and else by its model calls.
StepKind = Literal["forward", "backward", "update"]


class Phase(IntEnum):
    """The order in which an event's listeners run. Within a phase, they run in the order they were added."""

    SAVE = 0  # keep or hand over state before anything has changed it
    DIAGNOSE = 1  # look into a fault while its batch and weights are still at hand
    DEVICE = 2  # launch a lazy device's graph, or shard a model
    SAMPLE = 3  # start or stop the op sampler, so that it does not see the phases that follow
    PREPARE = 4  # convert weights or optimizer settings, or put them back
    WATCH = 5  # observe


class Event(Generic[Arguments]):
    """The listeners to one event. A listener may add or remove listeners while it is called."""

    def __init__(self) -> None:
        self._phases: list[tuple[Phase, Callable[Arguments, object]]] = []
        self._listeners: tuple[Callable[Arguments, object], ...] = ()
        self.has_happened = False

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        self.has_happened = True
        for listener in self._listeners:
            listener(*args, **kwargs)

    def listen(self, listener: Callable[Arguments, object], phase: Phase = Phase.WATCH) -> None:
        """Adding a listener that is already there changes nothing."""
        if listener not in self._listeners:
            self._set(sorted([*self._phases, (phase, listener)], key=lambda each: each[0]))

    def discard(self, listener: Callable[Arguments, object]) -> None:
        if listener in self._listeners:
            self._set([each for each in self._phases if each[1] != listener])

    def _set(self, phases: list[tuple[Phase, Callable[Arguments, object]]]) -> None:
        self._phases, self._listeners = phases, tuple(listener for _, listener in phases)


class Events:
    def __init__(self) -> None:
        # Before a module's first outermost call of this run.
        self.model = Event[[nn.Module, Model]]()
        # Before and after an outermost call of a module that has weights. The second gets its output.
        self.forward = Event[[nn.Module, Args, Kwargs]]()
        self.forward_done = Event[[nn.Module, Any]]()
        # That call has failed and been mended, and is about to be made again.
        self.repeat = Event[[nn.Module, Args, Kwargs]]()
        # A model is called with another training flag or grad mode than last time.
        self.mode = Event[[nn.Module]]()
        # Around a backward pass that is not inside another. Afterwards the gradients are unscaled.
        self.backward = Event[[BackwardCall]]()
        self.backward_done = Event[[BackwardCall]]()
        # A scaled backward pass gave gradients that were not finite, and they have been zeroed. The argument is
        # `late`: the pass that overflowed may not be the latest. The next overflow is then told at once.
        self.overflow = Event[[bool]]()
        # An optimizer's step starts (after any closure). It will change the weights, as the scaler does not skip
        # it. It is over, with whether it was skipped.
        self.update = Event[[Optimizer]]()
        self.weights_changing = Event[[Optimizer]]()
        self.update_done = Event[[Optimizer, bool]]()
        # Around the start of a DataLoader, and around each request for a batch.
        self.fetch = Event[[]]()
        self.fetch_done = Event[[]]()
        # A DataLoader's iterator and the batch that it has just given, before `fetch_done`.
        self.batch = Event[[Iterator[Any], Any]]()
        # The current iteration holds work that the others do not, and so is left out of the timing.
        self.disturbed = Event[[]]()
        # An iteration is about to be timed. A lazy device finishes it here.
        self.step_ending = Event[[]]()
        # An iteration has ended, with the number of iterations so far.
        self.step = Event[[StepKind, int]]()
        # A step's number and its loss. On an accelerator it arrives some steps late.
        self.loss = Event[[int, float]]()
        # Code outside the model can now meet 16-bit activations, through a hook or an attribute.
        self.halves_escape = Event[[]]()
        # amp_nb has put modules into fp32, so the faults that were seen before may be gone.
        self.cured = Event[[]]()
        # Under --nproc, every rank is about to run the same backward pass.
        self.shared_pass = Event[[]]()
        # Its gradients for these weights will be averaged after it, and not by DDP.
        self.averaged_by_hand = Event[[list[Tensor]]]()
        # A few times a second, on the cell's thread, outside the cell's own forward and backward passes.
        self.tick = Event[[]]()
