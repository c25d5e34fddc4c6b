"""The models and the timing method that the benchmarks share."""

import contextlib
import gc
import io
import math
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import amp_nb

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
WARM_UP = 4
LEAST_ROUNDS = 3


@dataclass
class Problem:
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    optimizer_class: type = torch.optim.SGD
    passes: int = 1  # backward passes in each step

    def to(self, device):
        self.model, self.x, self.y = self.model.to(device), self.x.to(device), self.y.to(device)
        self.optimizer = self.optimizer_class(self.model.parameters(), lr=1e-4)
        return self


def mlp(width, depth=2, rows=8, classes=8, **options):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(width, classes))
    return Problem(model, torch.randn(rows, width), torch.randint(classes, (rows,)), **options)


class Transformer(nn.Module):
    def __init__(self, width, depth, vocabulary):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, 8)
        block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, depth)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)).mean(1))


def transformer(width, depth, rows, length, vocabulary=1000):
    tokens, labels = torch.randint(vocabulary, (rows, length)), torch.randint(8, (rows,))
    return Problem(Transformer(width, depth, vocabulary), tokens, labels, torch.optim.AdamW)


def conv_net(width, rows, size):
    def block(into, out):
        return nn.Conv2d(into, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU(), nn.MaxPool2d(2)

    head = nn.Flatten(), nn.Linear(2 * width * (size // 4) ** 2, 8)
    model = nn.Sequential(*block(3, width), *block(width, 2 * width), *head)
    return Problem(model, torch.randn(rows, 3, size, size), torch.randint(8, (rows,)), torch.optim.AdamW)


def wait(device):
    if device == "cuda":
        torch.cuda.synchronize()


class Clock:
    """Iterate over it in place of a loader. It times all the steps after the warm-up, as one span."""

    read = time.perf_counter

    def __init__(self, problem, steps, device):
        self.batch, self.steps, self.device = (problem.x, problem.y), steps, device
        self.seconds_per_step = None

    def __len__(self):
        return WARM_UP + self.steps + 1

    def __iter__(self):
        for _ in range(WARM_UP):
            yield self.batch
        wait(self.device)
        start = Clock.read()
        for _ in range(self.steps):
            yield self.batch
        wait(self.device)
        self.seconds_per_step = (Clock.read() - start) / self.steps
        yield self.batch


def interleaved(contenders, rounds, seconds=math.inf):
    """Runs each once a round, in a rotating order. Returns each one's results, by name.

    After `seconds`, no further round starts once there are enough for a median.
    """
    names, results = list(contenders), {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    for index in range(rounds):
        if index >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name in names[index % len(names) :] + names[: index % len(names)]:
            gc.collect()
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                results[name].append(contenders[name]())
    return results


def ratio(times, reference):
    """The median of the rounds' ratios, and their middle half."""
    if len(times) == 1:
        return f"{times[0] / reference[0]:.2f}"
    low, median, high = statistics.quantiles(
        [a / b for a, b in zip(times, reference, strict=True)], method="inclusive"
    )
    return f"{median:.2f} ({low:.2f}–{high:.2f})"


def milliseconds(seconds):
    return f"{1000 * seconds:,.{2 if seconds < 0.01 else 0}f} ms"


def describe(device):
    runtime = amp_nb.detect(device)
    native = ", ".join(runtime.native) or "no 16-bit type"
    return f"{runtime.device_name}; native: {native}; torch {torch.__version__}; {torch.get_num_threads()} threads"


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
