"""One training loop, written for each contender. Each takes (problem, batches, precision, device)."""

import logging
from contextlib import nullcontext
from functools import cache

import torch
import torch.nn.functional as F
from common import DTYPES

PLAIN_CELL = """
for x, y in batches:
    optimizer.zero_grad()
    for _ in range(passes):
        F.cross_entropy(model(x), y).backward()
    optimizer.step()
"""


def by_hand(problem, batches, precision, device):
    model, optimizer = problem.model, problem.optimizer
    scaler = torch.amp.GradScaler(device, 256.0) if precision == "fp16" else None
    for x, y in batches:
        optimizer.zero_grad()
        for _ in range(problem.passes):
            with torch.autocast(device, DTYPES[precision]) if precision in DTYPES else nullcontext():
                loss = F.cross_entropy(model(x), y)
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()


@cache
def shell():
    """IPython with a kernel's display, so that the live view is really drawn."""
    from IPython.core.interactiveshell import InteractiveShell

    instance = InteractiveShell.instance()
    instance.kernel = object()
    instance.run_line_magic("load_ext", "amp_nb")
    return instance


def with_magic(problem, batches, arguments, device):
    variables = {"model": problem.model, "optimizer": problem.optimizer, "passes": problem.passes}
    shell().user_ns.update(variables, batches=batches, F=F)
    shell().run_cell(f"%%amp {arguments} --device {device}{PLAIN_CELL}").raise_error()
    shell().user_ns.update(dict.fromkeys([*variables, "batches", "x", "y"]))


def with_decorator(problem, batches, precision, device):
    import amp_nb

    model, optimizer = problem.model, problem.optimizer

    @amp_nb.amp(precision, device=device)
    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    for x, y in batches:
        step(x, y)
    amp_nb.last_report()


def accelerator_for(precision, device):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    return Accelerator(mixed_precision=precision, cpu=device == "cpu")


def fabric_for(precision, device):
    from lightning import Fabric

    logging.getLogger("lightning.fabric.utilities.rank_zero").setLevel(logging.ERROR)
    mixed = {"bf16": "bf16-mixed", "fp16": "16-mixed"}[precision]
    return Fabric(accelerator=device, devices=1, precision=mixed)


def with_accelerate(problem, batches, precision, device):
    accelerator = accelerator_for(precision, device)
    _train(*accelerator.prepare(problem.model, problem.optimizer), accelerator.backward, batches)


def with_fabric(problem, batches, precision, device):
    fabric = fabric_for(precision, device)
    _train(*fabric.setup(problem.model, problem.optimizer), fabric.backward, batches)


def _train(model, optimizer, backward, batches):
    for x, y in batches:
        optimizer.zero_grad()
        backward(F.cross_entropy(model(x), y))
        optimizer.step()
