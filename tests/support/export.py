"""Cells and helpers that the export's tests share."""

import linecache
from functools import partial
from itertools import count
from textwrap import dedent

import torch

import amp_nb
from amp_nb.export import export
from amp_nb.spec.plan import make_plan
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime

SETUP = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs, labels = torch.randn(16, 4), torch.randint(3, (16,))
loader = DataLoader(TensorDataset(inputs, labels), batch_size=4)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
criterion = nn.CrossEntropyLoss()
opt = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
"""

PLAIN = """\
for x, y in loader:
    opt.zero_grad()
    loss = criterion(model(x), y)
    loss.backward()
    opt.step()
"""

_CELL_NUMBERS = count()


def plan_for(precision, device="cpu", **options):
    request = Request().updated(precision=precision, device=device, **options)
    return make_plan(request, Runtime(device=device.partition(":")[0], native=("bf16", "fp16")))


def exported(source, precision="bf16", namespace=None, to_file=False, **options):
    return export(dedent(source), plan_for(precision, **options), namespace, to_file=to_file).code


def exported_after_a_run(cell, precision, setup=SETUP, **options):
    """The export of a cell that has just run under the magic, and the variables that it left."""
    kernel = run(setup)
    given = {"device": "cpu", "quiet": True, **options}
    helpers = {"amp": amp_nb.amp, "given": (precision, given), "body": partial(run, cell, kernel)}
    exec("with amp(given[0], **given[1]): body()", kernel, helpers)  # where it finds the models' names
    plan = plan_for(precision, **options)
    return export(dedent(cell), plan, kernel, history=[amp_nb.last_report()]).code, kernel


def run(source, namespace=None):
    """Run a cell as IPython does, which keeps its source in linecache."""
    namespace = {"__name__": "__main__"} if namespace is None else namespace
    source, name = dedent(source), f"<export cell {next(_CELL_NUMBERS)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)
    return namespace


def results(namespace):
    """Every weight and buffer that a cell left, and its `score`."""
    found = {"score": torch.as_tensor(namespace.get("score", 0))}
    for name, value in namespace.items():
        if isinstance(value, torch.nn.Module):
            found |= {f"{name}.{key}": tensor for key, tensor in value.state_dict().items()}
    return found
