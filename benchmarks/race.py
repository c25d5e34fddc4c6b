"""Times several loops on one problem."""

from functools import partial

import torch
from common import Clock, interleaved

RACE_SECONDS = 6  # for one row of a table, so that a slow machine runs fewer rounds and not for longer


def step_seconds(loop, make, settings, device, steps):
    torch.manual_seed(0)
    problem = make().to(device)
    clock = Clock(problem, steps, device)
    loop(problem, clock, settings, device)
    return clock.seconds_per_step


def race(contenders, make, device, rounds, seconds, limit=RACE_SECONDS):
    """`contenders` maps a name to (loop, settings). The first sets the number of steps."""
    loop, settings = next(iter(contenders.values()))
    pace = min(interleaved({"": partial(step_seconds, loop, make, settings, device, 3)}, 2)[""])
    steps = max(3, round(seconds / pace))
    runs = {
        name: partial(step_seconds, loop, make, settings, device, steps)
        for name, (loop, settings) in contenders.items()
    }
    return interleaved(runs, rounds, limit)
