"""Peak tensor memory under %%amp, over the hand-written loop's: python benchmarks/peak_memory.py

torch's profiler records every allocation and release of tensor memory, from the building of the model to the
end of the cell. The peak is the largest running total, so it includes the first steps and the checks, and it
is the same on every run.
"""

import argparse
import contextlib
import copy
import gc
import io
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from common import DTYPES, describe, table
from loops import shell
from torch import nn

STEPS = 3
TRAINING = """
for _ in range(STEPS):
    optimizer.zero_grad()
    for _ in range(passes):
        F.cross_entropy(model(batch()), labels).backward()
    optimizer.step()
"""
EVALUATION = """
with torch.no_grad():
    for _ in range(STEPS):
        F.cross_entropy(model(batch()), labels).item()
"""


def mlp(width, depth):
    return nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())))


# Each gives a model, a function that makes a batch, its rows, and the backward passes in a step.
def large_embedding(size):
    model = nn.Sequential(nn.Embedding(2**16 * size, 32), nn.Linear(32, 8))
    return model, lambda: torch.arange(64), 64, 1


def large_inputs(size):
    model = nn.Sequential(nn.Linear(2048, 2), nn.ReLU(), nn.Linear(2, 8))
    return model, lambda: torch.randn(512 * size, 2048), 512 * size, 4


def balanced_mlp(size):
    """Its activations take about as much memory as its weights."""
    return mlp(128 * size, 12), lambda: torch.randn(256 * size, 128 * size), 256 * size, 1


def evaluation(size):
    return mlp(32, 3).eval(), lambda: torch.randn(32768 * size, 32), 32768 * size, 0


def evaluation_of_a_held_batch(size):
    """The cell keeps the fp32 batch in a variable, as `for x, y in loader` does."""
    model, batch, rows, passes = evaluation(size)
    x = batch()
    return model, lambda: x, rows, passes


def conv_net(size):
    def block(into, out):
        return nn.Conv2d(into, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU(), nn.MaxPool2d(2)

    model = nn.Sequential(*block(3, 8), *block(8, 8), *block(8, 8), nn.Flatten(), nn.Linear(128, 8))
    return model, lambda: torch.randn(32 * size, 3, 32, 32), 32 * size, 1


WORKLOADS = {
    "large embedding": large_embedding,
    "large inputs, 4 passes a step": large_inputs,
    "balanced MLP": balanced_mlp,
    "evaluation loop": evaluation,
    "evaluation loop, batch held": evaluation_of_a_held_batch,
    "small conv net": conv_net,
}
LINES = ("fp32", "bf16", "fp16", "fp16-master", "debug bf16", "debug fp16")


def by_hand(precision, device, model, batch, labels, passes):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(device, 256.0, enabled=precision == "fp16")
    for _ in range(STEPS):
        optimizer.zero_grad()
        for _ in range(passes or 1):
            autocast = torch.autocast(device, DTYPES.get(precision), enabled=precision in DTYPES)
            with autocast, torch.set_grad_enabled(passes > 0):
                loss = F.cross_entropy(model(batch()), labels)
            if passes:
                scaler.scale(loss).backward()
        if passes:
            scaler.step(optimizer)
            scaler.update()


def with_master_weights(model, batch, labels, passes):
    """An fp16 copy computes, and the fp32 model takes the updates."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    half = copy.deepcopy(model).half()
    pairs = list(zip(model.parameters(), half.parameters(), strict=True))

    def in_fp16(x):
        return x.half() if x.is_floating_point() else x

    for _ in range(STEPS):
        optimizer.zero_grad()
        half.zero_grad()
        for _ in range(passes or 1):
            with torch.set_grad_enabled(passes > 0):
                loss = F.cross_entropy(half(in_fp16(batch())).float(), labels)
            if passes:
                (loss * 256).backward()
        if passes:
            for master, weight in pairs:
                master.grad = weight.grad.float().div_(256)
            optimizer.step()
            for master, weight in pairs:
                weight.data.copy_(master.data)


def with_magic(line, device, model, batch, labels, passes):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    variables = {"model": model, "batch": batch, "labels": labels, "passes": passes, "optimizer": optimizer}
    shell().user_ns.update(variables, STEPS=STEPS, F=F, torch=torch)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        result = shell().run_cell(f"%%amp {line} --device {device}{TRAINING if passes else EVALUATION}")
    shell().user_ns.update(dict.fromkeys(variables))
    result.raise_error()


def peak_bytes(device, workload, loop):
    def run():
        torch.manual_seed(0)
        model, batch, rows, passes = workload()
        loop(model.to(device), lambda: batch().to(device), torch.randint(8, (rows,)).to(device), passes)

    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
        gc.collect()
    events = [
        each
        for each in profile.kineto_results.events()
        if each.name() == "[memory]" and each.device_type().name.lower() == device
    ]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def ratios(device, workload, lines):
    references = {}
    for line in lines:
        precision = line.removeprefix("debug ").split()[0]
        if precision == "fp16-master":
            references[precision] = peak_bytes(device, workload, with_master_weights)
        elif precision not in references:
            references[precision] = peak_bytes(device, workload, partial(by_hand, precision, device))
        yield peak_bytes(device, workload, partial(with_magic, line, device)) / references[precision]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--size", type=int, default=1, help="makes every workload this many times larger")
    parser.add_argument("--only", default="", help="a part of a workload's name")
    parser.add_argument("lines", nargs="*", default=LINES, help="what follows %%%%amp")
    options = parser.parse_args()
    print(describe(options.device), end="\n\n")
    rows = [
        [name, *(f"{x:.2f}" for x in ratios(options.device, partial(make, options.size), options.lines))]
        for name, make in WORKLOADS.items()
        if options.only in name
    ]
    table(["Workload", *options.lines], rows)


if __name__ == "__main__":
    main()
