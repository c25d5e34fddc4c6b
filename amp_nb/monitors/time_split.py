"""Splits a step's time into data, forward, backward, optimizer and other, and counts its samples.

On a GPU the times are the device's, so "data" is the time for which it stood idle while a batch loaded.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from threading import get_ident
from typing import Any

import torch
from torch import nn

from amp_nb.compat.loaders import (
    batches_given,
    batches_in_all,
    is_iterable_style,
    nominal_batch_size,
    worker_count,
)
from amp_nb.core.context import Context
from amp_nb.core.events import Args, Event, Kwargs
from amp_nb.monitors.calls import first_input, is_batch_first
from amp_nb.monitors.clock import Clock, Moment
from amp_nb.monitors.phases import Break

PARTS = ("data", "forward", "backward", "optimizer", "other")
# Every step is split at first, and later only a burst in each period, which a tiny model does not feel.
# The period is prime, so that the bursts do not always fall on the same part of an epoch.
FIRST_STEPS, PERIOD, BURST = 48, 251, 16
MAX_KEPT = 256
MAX_SEGMENTS = 4096


@dataclass(slots=True)
class _Segment:
    """It lasts until the next one starts."""

    part: str
    start: Moment
    loaded: int = 0  # samples that a loader gave
    rows: int = 0  # samples and tokens that a model was given
    tokens: int = 0


@dataclass(frozen=True)
class _Step:
    seconds: dict[str, float]
    total: float
    samples: int
    tokens: int


def _samples_in(iterator: Iterator[Any], batch: Any) -> int:
    """0 if unknown. The loader knows best, as a collate function may put the batch in any dimension."""
    nominal = nominal_batch_size(iterator)
    if nominal and batches_given(iterator) != batches_in_all(iterator):
        return nominal
    first = first_input((batch,), {})
    rows = first.shape[0] if first is not None and first.dim() else 0
    return min(rows or nominal, nominal) if nominal else rows


def _without_outliers(steps: Sequence[_Step]) -> list[_Step]:
    """A median would miss the waits of a loader with workers, which come in every fourth step or so."""
    totals = sorted(step.total for step in steps)
    limit = 2 * totals[-1 - len(totals) // 10]
    return [step for step in steps if step.total <= limit]


class TimeSplit:
    def __init__(self, run: Context, clock: Clock) -> None:
        self._run, self._clock = run, clock
        self.active = False  # until the first step has ended: a CUDA event any sooner would start CUDA
        self._segments: list[_Segment] = []
        self._open: list[str] = []  # a backward pass may lie inside a forward pass, and an update inside it
        self._unread: deque[tuple[list[_Segment], Sequence[Break], bool]] = deque()
        self._steps: deque[_Step] = deque(maxlen=MAX_KEPT)
        self._loader: dict[str, Any] | None = None
        # How far the device is behind the host, up to a constant that its least value gives.
        self._lag = self._least_lag = 0.0
        self._forward_ends: list[tuple[float, float]] = []  # that lag, and how long the call took
        events = run.events
        self._listeners: list[tuple[Event[...], Callable[..., None]]] = [
            (events.fetch, partial(self._enter, "data")),
            (events.batch, self._batch),
            (events.fetch_done, self._leave),
            (events.forward, self._forward),
            (events.forward_done, self._leave),
            (events.backward, partial(self._enter, "backward")),
            (events.backward_done, self._leave),
            (events.update, partial(self._enter, "optimizer")),
            (events.update_done, self._leave),
        ]

    def _switch(self, active: bool) -> None:
        self.active = active
        for event, listener in self._listeners:
            event.listen(listener) if active else event.discard(listener)

    def _is_the_cells(self) -> bool:
        return (
            len(self._segments) < MAX_SEGMENTS and not self._run.own_work and get_ident() == self._run.thread
        )

    def _enter(self, part: str, *_: object) -> None:
        if self._is_the_cells():
            self._open.append(part)
            self._segments.append(_Segment(part, self._clock.now()))

    def _leave(self, *_: object) -> None:
        if self._open and self._is_the_cells():
            self._open.pop()
            self._segments.append(_Segment(self._open[-1] if self._open else "other", self._clock.now()))

    def _batch(self, iterator: Iterator[Any], batch: object) -> None:
        if self._open and self._is_the_cells():
            self._segments[-1].loaded = _samples_in(iterator, batch)
            if self._loader is None or not self._steps:
                self._loader = {
                    "workers": worker_count(iterator),
                    "iterable": is_iterable_style(iterator),
                    "batches": batches_in_all(iterator),
                }

    def _forward(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not self._is_the_cells():
            return
        self._open.clear()  # the cell may have caught an error that left one open
        self._enter("forward")
        if (first := first_input(args, kwargs)) is not None and first.dim() > 1:
            # A matrix of whole numbers is taken for token ids, padding included.
            are_tokens = first.dim() == 2 and first.dtype in (torch.int64, torch.int32)
            self._segments[-1].rows, self._segments[-1].tokens = first.shape[0], first.numel() * are_tokens

    def start_again(self) -> None:
        """The loop has turned out to be of another kind, with longer steps."""
        self._unread.clear()
        self._steps.clear()

    def end_step(self, count: int, end: Moment, breaks: Sequence[Break], is_timed: bool) -> int:
        """Returns the number of the next step at whose end it has to be called."""
        if self.active and len(self._segments) < MAX_SEGMENTS:
            self._unread.append(([*self._segments, _Segment("other", end)], breaks, is_timed))
        self._segments, self._open = [_Segment("other", end)], []
        wanted = count < FIRST_STEPS or count % PERIOD < BURST
        if wanted != self.active:
            self._switch(wanted)
        return count + (1 if wanted else PERIOD - count % PERIOD)

    def collect(self, wait: bool) -> None:
        """Take in the steps that the device has finished. With `wait`, it has finished them all."""
        reached = self._run.backend.reached
        while self._unread and (wait or (end := self._unread[0][0][-1].start.mark) is None or reached(end)):
            segments, breaks, is_timed = self._unread.popleft()
            seconds = [self._clock.seconds_between(a.start.mark, b.start.mark) for a, b in pairwise(segments)]
            known = [each for each in seconds if each is not None]
            if len(known) < len(seconds):
                continue
            if self._clock.has_events and len(self._steps) < FIRST_STEPS // 2:
                self._follow_lag(segments, known, is_timed and not breaks)
            if is_timed:
                self._steps.append(_summed(segments, known, breaks, is_batch_first(self._run)))

    def _follow_lag(self, segments: list[_Segment], seconds: list[float], is_timed: bool) -> None:
        for (segment, following), took in zip(pairwise(segments), seconds, strict=True):
            self._lag += took - (following.start.host - segment.start.host)
            self._least_lag = min(self._least_lag, self._lag)
            if is_timed and segment.part == "forward" and took > 0:
                self._forward_ends.append((self._lag, took))

    def _device_keeps_up(self) -> bool | None:
        """Whether the device ends a forward pass about as soon as Python has launched its last kernel."""
        if not self._forward_ends:
            return None
        return statistics.median((lag - self._least_lag) / took for lag, took in self._forward_ends) < 0.1

    def fields(self) -> dict[str, Any]:
        """The Report's fields. What has no field goes into its details."""
        self._run.details.pop("time", None)
        if not self._steps:
            return {}
        steps = _without_outliers(self._steps)
        seconds = math.fsum(step.total for step in steps)
        if seconds <= 0:
            return {}
        samples, tokens = sum(step.samples for step in steps), sum(step.tokens for step in steps)
        self._run.details["time"] = {
            "steps": len(steps),
            "on_host": self._run.backend.asynchronous and not self._clock.has_events,
            "loader": self._loader,
            "tokens_per_second": tokens / seconds if tokens else None,
            "device_keeps_up": self._device_keeps_up(),
        }
        return {
            "time_ms": {
                part: 1000 * sum(each.seconds[part] for each in steps) / len(steps) for part in PARTS
            },
            "samples_per_second": samples / seconds if samples else None,
        }


def _summed(
    segments: list[_Segment], seconds: list[float], breaks: Sequence[Break], batch_first: bool
) -> _Step:
    parts = dict.fromkeys(PARTS, 0.0)
    loaded = rows = tokens = 0
    pass_counted = updated = False
    for (segment, following), took in zip(pairwise(segments), seconds, strict=True):
        middle = (segment.start.host + following.start.host) / 2
        if any(each.start.host <= middle < each.end.host for each in breaks):
            continue
        parts[segment.part] += took
        loaded += segment.loaded
        if segment.part == "backward":
            pass_counted = False
        elif segment.part == "forward" and not pass_counted:
            if updated:  # a second optimizer goes over the same samples again
                rows = tokens = 0
            rows, tokens, pass_counted, updated = rows + segment.rows, tokens + segment.tokens, True, False
        elif segment.part == "optimizer":
            updated = True
    return _Step(parts, sum(parts.values()), loaded or rows * batch_first, tokens)
