"""Tiny language models whose values pass fp16's limit, trained with LoRA under fp16, against fp32.

python tests/support/t4/launch.py benchmarks/language_models.py     losses, products and memory, on the stand-in T4
python benchmarks/language_models.py search --device cpu            what finding the cures costs
"""

import argparse
import gc
import statistics
import time
import warnings
from contextlib import nullcontext
from itertools import pairwise

import torch
from common import describe, table, wait

import amp_nb
from amp_nb.diagnose.check import FirstBatches
from tests.support import language_models as lm

MIB = 2**20


def trained(family, device, precision, layers, steps, **options):
    """Each step's loss and seconds, and the run's peak in bytes. fp32 runs without amp_nb."""
    dtype = torch.bfloat16 if precision == "fp16" else torch.float32
    model = lm.with_lora(lm.tiny_model(family, layers, dtype=dtype).to(device))
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    losses, times = [], [time.perf_counter()]
    with amp_nb.amp("fp16", device=device, quiet=True, **options) if precision == "fp16" else nullcontext():
        for loss in lm.train(model, lm.tokens(device), steps):
            wait(device)
            losses.append(loss)
            times.append(time.perf_counter())
    seconds = [end - start for start, end in pairwise(times)]
    return losses, seconds, torch.cuda.max_memory_allocated() if device == "cuda" else None


def results(options):
    def row(family):
        exact, _, exact_peak = trained(family, options.device, "fp32", options.layers, options.steps)
        losses, _, peak = trained(family, options.device, "fp16", options.layers, options.steps)
        report, gap = amp_nb.last_report(), max(abs(a - b) for a, b in zip(losses, exact, strict=True))
        memory = f"{peak / exact_peak:.2f} of {exact_peak / MIB:.0f} MiB" if peak else "not measured"
        share = f"{report.op_totals.share_16bit:.0%}"
        return [
            family,
            f"{exact[0]:.2f} to {exact[-1]:.2f}",
            f"{gap:.4f}",
            report.skipped_steps,
            share,
            memory,
        ]

    header = ["family", "fp32's loss", "largest gap", "skipped", "FLOPs in 16 bits", "peak over fp32's"]
    table(header, map(row, lm.FAMILIES))


def search(options):
    """The check and its search, in ordinary steps. The first step also converts the weights and watches the ops."""

    def timed(*arguments):
        start = time.perf_counter()
        result = check(*arguments)
        checks.append(time.perf_counter() - start)
        return result

    def cost(family, layers):
        checks.clear()
        _, seconds, _ = trained(family, options.device, "fp16", layers, 6, emulate=options.device == "cpu")
        ordinary = statistics.median(seconds[3:])
        return f"{sum(checks) / ordinary:.1f}; the whole first step {seconds[0] / ordinary:.1f}"

    checks, check, FirstBatches._check = [], FirstBatches._check, timed
    cost("gemma3", 2)  # torch imports more as it first runs
    table(["family", "18 layers", "36 layers"], ([x, cost(x, 18), cost(x, 36)] for x in lm.FAMILIES))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", nargs="?", choices=["results", "search"], default="results")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--layers", type=int, default=18)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe(options.device), "\n")
    {"results": results, "search": search}[options.measure](options)


if __name__ == "__main__":
    main()
