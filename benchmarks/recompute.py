"""What --recompute saves and costs on a 12-layer transformer.

python benchmarks/recompute.py [--device cuda] [--precision bf16] [--rounds 7]
"""

import argparse
import gc
import itertools

import torch
from common import Problem, describe, ratio, table
from loops import with_magic
from race import race
from torch import nn
from torch.profiler import ProfilerActivity, profile

import amp_nb

STEPS = 3  # amp_nb samples ops in the first two


class Transformer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, width), nn.Linear(width, 8)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, 12)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)).mean(1))


def problem(device, dropout):
    width, rows, length = (128, 8, 64) if device == "cpu" else (512, 32, 256)
    tokens, labels = torch.randint(1000, (rows, length)), torch.randint(8, (rows,))
    return Problem(Transformer(width, dropout), tokens, labels, torch.optim.AdamW)


def train(device, dropout, precision, recompute):
    torch.manual_seed(0)
    made = problem(device, dropout).to(device)
    with amp_nb.amp(precision, device=device, recompute=recompute, quiet=True) as run:
        for _ in range(STEPS):
            made.optimizer.zero_grad()
            nn.functional.cross_entropy(made.model(made.x), made.y).backward()
            made.optimizer.step()
    return run.report


def allocator_peak(device, work):
    """What `work` returns, and the most that torch's allocator had handed out meanwhile."""
    gc.collect()
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        return work(), torch.cuda.max_memory_allocated() - before  # the run resets the mark
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = work()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    events.sort(key=lambda each: each.start_ns())
    return result, max(itertools.accumulate(each.nbytes() for each in events))


def row(device, precision, dropout, rounds):
    def peak(recompute):
        return allocator_peak(device, lambda: train(device, dropout, precision, recompute))

    (plain, plain_peak), (recomputed, recomputed_peak) = peak(False), peak(True)
    lines = {False: (with_magic, precision), True: (with_magic, f"{precision} --recompute")}
    times = race(lines, lambda: problem(device, dropout), device, rounds, 1.5, limit=60)
    ran = plain.precision
    return [
        f"{ran}, dropout {dropout}",
        f"{recomputed.memory_parts['activations'] / plain.memory_parts['activations']:.2f}",
        f"{recomputed_peak / plain_peak:.2f}",
        ratio(times[True], times[False]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(describe(options.device), "\n")
    print("With --recompute over without it.\n")
    header = ["model", "activations", "peak", "step time"]
    table(header, [row(options.device, options.precision, x, options.rounds) for x in (0.0, 0.1)])


if __name__ == "__main__":
    main()
