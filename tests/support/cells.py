"""Runs source text as a cell, with no kernel, and follows a finding's advice as a reader would."""

import itertools
import linecache
import re
import textwrap
from dataclasses import dataclass

import torch
from torch import nn

from amp_nb.session.history import STATE
from amp_nb.session.runner import Runner, plan_for
from amp_nb.spec.options import parse
from amp_nb.spec.report import Report
from amp_nb.state.cells import describe_cell

_NUMBERS = itertools.count()


@dataclass
class Ran:
    report: Report
    variables: dict
    failure: AssertionError | None
    source: str

    def __getitem__(self, name):
        return self.variables[name]

    @property
    def warnings(self):
        """By code, without the one about the test machine."""
        return {each.code: each.message for each in self.report.warnings if each.code != "slow-hardware"}

    @property
    def fault(self):
        return self.report.details["why"]["faults"][0]

    def line_of(self, text):
        return next(number for number, line in enumerate(self.source.splitlines(), 1) if text in line)


def run_cell(line, *parts, **variables):
    """`line` is what follows %%amp. A failed assert of the cell is returned, and any other error raised."""
    source, filename = "".join(map(textwrap.dedent, parts)), f"<guards-cell-{next(_NUMBERS)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    variables = {"torch": torch, "nn": nn, "F": nn.functional, "__name__": "cell", **variables}
    command, cell = parse(line), describe_cell(lambda: variables, source, filename)
    runner = Runner(plan_for(command.request(STATE.default), cell), cell, debug=command.verb == "debug")
    failure = None
    torch.manual_seed(0)
    runner.session.start()
    try:
        exec(compile(source, filename, "exec"), variables)
    except AssertionError as error:
        failure = error
    finally:
        runner.session.stop()
    return Ran(runner.settle(failure), variables, failure, source)


def advised_lines(line, message):
    """Each %%amp line that a message's advice leads to."""
    added = re.findall(r"[Aa]dd (--.*?) to the %%amp line", message)
    options = line.partition(" ")[2]
    return [f"{line} {each}" for each in added] + [f"bf16 {options}"] * ("use bf16" in message.lower())


def loop(
    steps=6, loss="F.mse_loss(model(x), y)", optimizer="SGD(model.parameters(), lr=0.05)", before="pass"
):
    return f"""
        opt = torch.optim.{optimizer}
        losses = []
        for step in range(1, {steps} + 1):
            {before}
            opt.zero_grad()
            loss = {loss}
            loss.backward()
            opt.step()
            losses.append(loss.item())
    """.rstrip(" ")


DATA = """
    x = torch.randn(16, 4)
    y = (x[:, :1] - x[:, 1:2]).repeat(1, 4)
"""
MLP = DATA + "    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))\n"
NORMED = (
    DATA + "    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, momentum=0.5), nn.Linear(8, 4))\n"
)
LEARNS = "assert losses[-1] < 0.9 * losses[0], losses\n"
