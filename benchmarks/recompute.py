"""What --recompute saves and costs on a 12-layer transformer, and how close %amp memory's estimates come.

python benchmarks/recompute.py [--device cuda] [--precision bf16] [--rounds 7]
"""

import argparse
import gc
import itertools
import time

import torch
from common import describe, interleaved, ratio, table, wait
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


def train(device, dropout, precision, recompute, steps):
    """The report, and the seconds that each step after the first three took: CPU time on a CPU."""
    width, rows, length = (128, 8, 64) if device == "cpu" else (512, 32, 256)
    clock = time.process_time if device == "cpu" else time.perf_counter
    torch.manual_seed(0)
    model = Transformer(width, dropout).to(device)
    tokens, labels = torch.randint(1000, (rows, length)).to(device), torch.randint(8, (rows,)).to(device)
    optimizer, marks = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    with amp_nb.amp(precision, device=device, recompute=recompute, quiet=True) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), labels).backward()
            optimizer.step()
            wait(device)
            marks.append(clock())
    return run.report, [later - earlier for earlier, later in itertools.pairwise(marks[STEPS - 1 :])]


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


def estimate(report, precision, recompute):
    details = report.details["memory"]
    rows = (x for x in details["estimates"] if (x["precision"], x["recompute"]) == (precision, recompute))
    return next(rows)["peak"] - details["other"]


def row(device, precision, dropout, rounds):
    def peak(recompute):
        return allocator_peak(device, lambda: train(device, dropout, precision, recompute, STEPS)[0])

    def timed(recompute):
        return lambda: min(train(device, dropout, precision, recompute, STEPS + 2)[1])

    (plain, plain_peak), (recomputed, recomputed_peak) = peak(False), peak(True)
    times = interleaved({False: timed(False), True: timed(True)}, rounds)
    ran = plain.precision
    return [
        f"{ran}, dropout {dropout}",
        f"{recomputed.memory_parts['activations'] / plain.memory_parts['activations']:.2f}",
        f"{recomputed_peak / plain_peak:.2f}",
        ratio(times[True], times[False]),
        f"{estimate(plain, ran, False) / plain_peak:.2f}",
        f"{estimate(plain, ran, True) / recomputed_peak:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(describe(options.device), "\n")
    print("With --recompute over without it, and then the plain run's estimates over the measured peaks.\n")
    header = ["model", "activations", "peak", "step time", "estimate", "estimate with --recompute"]
    table(header, [row(options.device, options.precision, x, options.rounds) for x in (0.0, 0.1)])


if __name__ == "__main__":
    main()
