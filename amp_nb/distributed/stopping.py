"""Stop under --nproc: the kernel asks, and the ranks raise KeyboardInterrupt at a place that all have reached.

A rank that stopped by itself would leave the others waiting in a collective, or with one more update than it has.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from amp_nb.compat.autograd import in_backward
from amp_nb.core.context import Context, Part
from amp_nb.core.events import Phase
from amp_nb.core.module_calls import INSIDE, THREAD
from amp_nb.core.optimizers import Optimizers
from amp_nb.distributed.shared_folder import Counter, SharedFolder

# A second press within this time is the same request. After it, ranks that call no model are signalled.
PATIENCE_SECONDS = 3.0
# A position is the number of backward passes and updates so far, then the batches and model calls since the last.
_STEP = 1 << 32


class TrainingLost(Exception):
    """The ranks did not stop together. Its text says why."""


class StopRequests:
    """The kernel's side."""

    def __init__(self, folder: SharedFolder, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout
        self._pressed = False
        self._requests = 0
        self._asked_at = 0.0

    @contextmanager
    def collected(self) -> Iterator[None]:
        """Inside, Stop raises nothing, and is only noted for `pass_on`."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, lambda *_: setattr(self, "_pressed", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    @property
    def is_unanswered(self) -> bool:
        """Whether Stop was pressed, and has not been raised in the cell."""
        return self._pressed or max(self._folder.counts(Counter.STOPS_RAISED)) < self._requests

    def pass_on(self) -> bool:
        """Returns whether the ranks are slow to stop. Raises TrainingLost when the wait for them is over."""
        folder, waited = self._folder, time.monotonic() - self._asked_at
        pressed, self._pressed = self._pressed, False
        finished = all(folder.counts(Counter.FINISHED))
        # Once Stop has been raised, a cell that catches it goes on, and can be stopped again.
        waiting = self._requests > 0 and (finished or self.is_unanswered)
        if self._requests and waited < PATIENCE_SECONDS:
            return False
        if pressed and waiting:
            raise TrainingLost("Stop was pressed again before the processes had sent their results")
        if waiting and not finished and waited > self._timeout:
            raise TrainingLost(
                f"The processes did not reach the same step within {self._timeout:g} s of Stop"
            )
        if pressed:
            self._requests, self._asked_at = self._requests + 1, time.monotonic()
            for rank in range(folder.ranks):
                folder.set(rank, Counter.STOPS_ASKED, self._requests)
        return waiting


class Stopping(Part):
    """A rank's side. It stops before a batch or a model call, which costs no communication until Stop."""

    def __init__(self, run: Context, folder: SharedFolder, rank: int) -> None:
        super().__init__(run)
        self._folder, self._rank, self._optimizers = folder, rank, run.shared(Optimizers)
        self._position = _STEP  # above the 0 of a rank that has never waited
        self._is_busy = False  # in a backward pass, an update or a wait
        self.stops_raised = 0
        events = run.events
        for event in (events.fetch, events.forward):
            event.listen(self._arrive, Phase.SAVE)
        for start, end in ((events.backward, events.backward_done), (events.update, events.update_done)):
            start.listen(lambda *_: setattr(self, "_is_busy", True), Phase.SAVE)
            end.listen(lambda *_: setattr(self, "_is_busy", False))
        events.update.listen(self.count_step, Phase.SAVE)
        events.shared_pass.listen(self.count_step, Phase.SAVE)
        folder.set(rank, Counter.POSITION, self._position)

    def install(self, stack: ExitStack) -> None:
        self._is_busy = False
        stack.callback(setattr, self, "_is_busy", True)

    def count_step(self, *_: object) -> None:
        self._move_to((self._position // _STEP + 1) * _STEP)

    def _move_to(self, position: int) -> None:
        self._position = position
        self._folder.set(self._rank, Counter.POSITION, position)

    def _arrive(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread() and not self._is_inside_a_step():
            self._move_to(self._position + 1)
            self._stop_if_asked()

    def on_signal(self, *_: object) -> None:
        """For a cell that has gone on to something else, such as a download."""
        if not (self._is_busy or THREAD.where == INSIDE or self._is_inside_a_step()):
            self._stop_if_asked()

    def _is_inside_a_step(self) -> bool:
        """A checkpoint calls modules during backward, and a closure calls them during an optimizer's step."""
        return self.run.own_work or self._optimizers.is_stepping or in_backward()

    def _stop_if_asked(self) -> None:
        asked = self._folder.get(self._rank, Counter.STOPS_ASKED)
        if asked == self.stops_raised:
            return
        self._is_busy = True
        try:
            if self._all_wait_here():
                self.stops_raised = asked
                self._folder.set(self._rank, Counter.STOPS_RAISED, asked)
                raise KeyboardInterrupt
        finally:
            self._is_busy = False

    def _all_wait_here(self) -> bool:
        """Waits for the ranks that are behind. One that is ahead may need this one, which then goes on."""
        folder, here = self._folder, self._position
        folder.set(self._rank, Counter.WAITS_AT, here)
        while True:
            # Positions first: a rank that has stopped here may move on, if the cell catches the interrupt.
            furthest = max(folder.counts(Counter.POSITION))
            others = zip(folder.counts(Counter.WAITS_AT), folder.counts(Counter.FINISHED), strict=True)
            if all(place == here or (finished and furthest == here) for place, finished in others):
                return True
            if furthest > here:
                return False
            time.sleep(0.005)
