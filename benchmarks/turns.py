"""Times loops that take turns of a few steps, each in a process of its own.

A shared CPU can halve its speed from one second to the next. Loops that alternate this quickly all feel that
alike, and they need separate processes because a `%%amp` cell patches torch until it ends.
"""

import contextlib
import gc
import io
import multiprocessing
import os
import sys
import time
import warnings

import cloudpickle
import torch
from common import LEAST_ROUNDS, WARM_UP, Clock

from amp_nb.monitors import steps as ticks

TURN_SECONDS = 0.03
_TICKS = ticks.TICK_SECONDS, ticks.MAX_TICK_SECONDS, ticks.TICK_SHARE
_connections = []


class TurnClock(Clock):
    """Waits for its turn before every `per_turn` steps, and leaves the waiting out of the time."""

    def __init__(self, problem, steps, per_turn, connection):
        super().__init__(problem, steps, "cpu")
        self.per_turn, self.connection = per_turn, connection

    def __iter__(self):
        for _ in range(WARM_UP):
            yield self.batch
        seconds = 0.0
        for _ in range(self.steps // self.per_turn):
            self._hand_over()
            start = Clock.read()
            for _ in range(self.per_turn):
                yield self.batch
            seconds += Clock.read() - start
        self.seconds_per_step = seconds / self.steps
        self._hand_over()
        yield self.batch

    def _hand_over(self):
        self.connection.send(None)
        self.connection.recv()


def _draw_as_often_as_alone(loops):
    """The live view goes by the wall clock, of which this loop gets only its share."""
    seconds, most_seconds, share = _TICKS
    ticks.TICK_SECONDS, ticks.MAX_TICK_SECONDS, ticks.TICK_SHARE = (
        seconds * loops,
        most_seconds * loops,
        share / loops,
    )


def _serve(connection):
    sys.modules["torch_xla"] = None  # or Lightning would have it query the cloud's metadata server
    warnings.simplefilter("ignore")
    if torch.get_num_threads() == 1 and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # cores differ in speed too
    while True:
        loop, settings, make, steps, per_turn, loops, Clock.read = cloudpickle.loads(connection.recv())
        _draw_as_often_as_alone(loops)
        torch.manual_seed(0)
        problem = make().to("cpu")
        clock = TurnClock(problem, steps, per_turn, connection)
        gc.collect()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            loop(problem, clock, settings, "cpu")
        connection.send(clock.seconds_per_step)


def _processes(count):
    context = multiprocessing.get_context("spawn")
    while len(_connections) < count:
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs,), daemon=True).start()
        _connections.append(ours)
    return _connections[:count]


def _round(connections, jobs):
    """Each one's seconds for a step."""
    for connection, job in zip(connections, jobs, strict=True):
        connection.send(cloudpickle.dumps(job))
        connection.recv()
    while True:
        answers = []
        for connection in connections:
            connection.send(None)
            answers.append(connection.recv())
        if None not in answers:
            return answers


def in_turns(contenders, make, steps, pace, rounds, seconds):
    """Like `interleaved`. `contenders` maps a name to (loop, settings), and `pace` is a step's rough time."""
    per_turn = max(1, round(TURN_SECONDS / pace))
    steps = max(1, round(steps / per_turn)) * per_turn
    names, results = list(contenders), {name: [] for name in contenders}
    connections, deadline = _processes(len(names)), None
    for index in range(rounds):
        if index >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        order = (
            names[index % len(names) :] + names[: index % len(names)]
        )  # one process may be a little faster
        jobs = [(*contenders[name], make, steps, per_turn, len(names), Clock.read) for name in order]
        for name, result in zip(order, _round(connections, jobs), strict=True):
            results[name].append(result)
        deadline = deadline or time.perf_counter() + seconds  # the first round also starts the processes
    return results
