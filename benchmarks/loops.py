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


def end_of_step(device):
    if device != "xla":
        return lambda: None
    import torch_xla

    return torch_xla.sync


def by_hand(problem, batches, precision, device):
    model, optimizer, end = problem.model, problem.optimizer, end_of_step(device)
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
        end()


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


def with_accelerate(problem, batches, precision, device):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(mixed_precision=precision, cpu=device == "cpu")
    model, optimizer = accelerator.prepare(problem.model, problem.optimizer)
    for x, y in batches:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()


def with_fabric(problem, batches, precision, device):
    from lightning import Fabric

    logging.getLogger("lightning.fabric.utilities.rank_zero").setLevel(logging.ERROR)
    fabric = Fabric(
        accelerator=device, devices=1, precision={"bf16": "bf16-mixed", "fp16": "16-mixed"}[precision]
    )
    model, optimizer = fabric.setup(problem.model, problem.optimizer)
    for x, y in batches:
        optimizer.zero_grad()
        fabric.backward(F.cross_entropy(model(x), y))
        optimizer.step()


def with_ignite(problem, batches, precision, device):
    """An Engine around the hand-written step, since ignite's own amp_mode is for CUDA alone."""
    from ignite.engine import Engine

    model, optimizer, end = problem.model, problem.optimizer, end_of_step(device)

    def step(engine, batch):
        optimizer.zero_grad()
        with torch.autocast(device, DTYPES[precision]):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        end()

    Engine(step).run(batches)
