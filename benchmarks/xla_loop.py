"""An unedited AdamW loop under amp_nb against a hand-written torch_xla loop: time, compiles and weights.

    PJRT_DEVICE=CPU python benchmarks/xla_loop.py

"cold" includes compiling, as in a cell's first run: each repeat has a width of its own, so no graph is cached.
"warm" finds its graphs compiled, which leaves amp_nb's fixed costs nothing to hide behind.
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import amp_nb

amp_nb.amp("fp32", device="xla", quiet=True)(lambda: None)()  # starts XLA as a cell would

import torch_xla  # noqa: E402
import torch_xla.core.xla_model as xm  # noqa: E402
from torch_xla.debug import metrics  # noqa: E402

DEVICE = torch_xla.device()


def by_hand(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("xla", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        loss.item()


def unedited(model, optimizer, batches):
    with amp_nb.amp("bf16", device="xla", quiet=True):
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
            loss.backward()
            optimizer.step()
            loss.item()


def measure(loop, width, batches):
    """Seconds, graphs compiled, and the final weights."""
    torch.manual_seed(0)
    layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    model = nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch_xla.sync()
    xm.wait_device_ops()
    metrics.clear_all()
    start = time.perf_counter()
    loop(model, optimizer, batches)
    xm.wait_device_ops()
    seconds = time.perf_counter() - start
    weights = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
    return seconds, metrics.counter_value("UncachedCompile") or 0, weights


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for option, default in [("--steps", 30), ("--width", 512), ("--batch", 256), ("--repeats", 7)]:
        parser.add_argument(option, type=int, default=default)
    args = parser.parse_args()
    batches = [(torch.randn(args.batch, 64), torch.randint(10, (args.batch,))) for _ in range(args.steps)]
    measure(unedited, 8, batches[:3])  # what a process does only once
    ratios, compiles, gap = {"cold": [], "warm": []}, {}, 0.0
    for repeat in range(args.repeats):
        order = [by_hand, unedited][:: -1 if repeat % 2 else 1]
        # Neighbouring widths, so that neither loop finds the other's graphs.
        widths = {loop: args.width + 2 * repeat + place for place, loop in enumerate(order)}
        cold = {loop: measure(loop, widths[loop], batches) for loop in order}
        compiles = {loop.__name__: cold[loop][1] for loop in order}
        width = widths[by_hand]
        measure(unedited, width, batches[:3])
        warm = {loop: measure(loop, width, batches) for loop in order}
        for name, results in [("cold", cold), ("warm", warm)]:
            ratios[name].append(results[unedited][0] / results[by_hand][0])
        gap = max(gap, (warm[unedited][2] - warm[by_hand][2]).abs().max().item())
    print(f"{args.steps} steps on {torch_xla.real_devices()[0]}, time under amp_nb / by hand:")
    for name, values in ratios.items():
        print(f"  {name}: median {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")
    print(f"graphs compiled: {compiles}; largest difference in weights: {gap}")


if __name__ == "__main__":
    main()
