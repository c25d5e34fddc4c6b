"""Count what runs in fp32 and raises in 16 bits: under plain autocast ("before") and under amp_nb ("after").

python benchmarks/sweep.py [--device cuda] [--time-limit 300] [--suite ops] [--only NAME] [--json FILE]
"""

import argparse
import io
import json
import random
import sys
import time
import warnings
from collections import Counter
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

import torch
from sweep_cases import models, samples
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import amp_nb

SUITES = {
    "ops": samples.ops,
    "out": samples.outs,
    "modules": samples.modules,
    "transformers": models.text,
    "torchvision": models.vision,
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Around(torch.nn.Linear):
    """A model whose forward is one case, so that the rule applies to it."""

    def forward(self, case, dtype):
        return case.forward(dtype)


def attempt(case, dtype, around_forward=nullcontext):
    """The case's output tensors, after a backward pass through them; or the text of what it raised."""
    model = Around(1, 1)
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(0)
    try:
        with around_forward():
            outputs = [leaf for leaf in tree_leaves(model(case, dtype)) if isinstance(leaf, torch.Tensor)]
        outputs = [output if output.layout == torch.strided else output.to_dense() for output in outputs]
        if losses := [output.real.float().mean() for output in outputs if output.requires_grad]:
            sum(losses).backward()
        return [output.detach() for output in outputs]
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()[:150]}".splitlines()[0]


def sweep_one(cases, precision, device, before_only):
    """Each case that raises before, and each that raises after."""
    dtype = DTYPES[precision]

    def recipe():
        return torch.autocast(device, dtype)

    before = after = [attempt(case, dtype, recipe) for case in cases]
    if not before_only:
        options = {"device": device, "outputs": "raw", "check": False, "quiet": True}
        with redirect_stderr(io.StringIO()), amp_nb.amp(precision, **options):
            after = [attempt(case, dtype) for case in cases]
    found = {"before": {}, "after": {}}
    for case, old, new in zip(cases, before, after, strict=True):
        if isinstance(old, str):
            found["before"][case.label] = old
        if isinstance(new, str):
            found["after"][case.label] = new
    return found


def sweep_suite(suite, options, seconds):
    entries = [
        (name, build)
        for name, build in SUITES[suite](options.device, options.samples)
        if not options.only or name in options.only
    ]
    random.Random(0).shuffle(entries)  # so that a run cut short is a fair sample
    deadline = time.monotonic() + seconds
    rows, unusable = [], []
    for done, (name, build) in enumerate(entries):
        if time.monotonic() > deadline:
            print(f"{suite}: out of time after {done} of {len(entries)}")
            break
        torch.manual_seed(0)
        try:
            cases = [case for case in build() if not isinstance(attempt(case, torch.float32), str)]
        except Exception:
            cases = []
        if not cases:
            unusable.append(name)
            continue
        for precision in options.precision or DTYPES:
            found = sweep_one(cases, precision, options.device, options.before_only)
            rows.append({"suite": suite, "name": name, "precision": precision, "cases": len(cases), **found})
    if unusable:
        print(f"{suite}: no case runs in fp32 for {', '.join(sorted(unusable))}")
    return rows


def summarise(rows):
    for precision in dict.fromkeys(row["precision"] for row in rows):
        chosen = sorted((row for row in rows if row["precision"] == precision), key=lambda row: row["name"])
        total = Counter()
        for row in chosen:
            total["cases"] += row["cases"]
            for kind in ("before", "after"):
                total[kind] += len(row[kind])
                total[f"{kind} names"] += bool(row[kind])
        print(
            f"{chosen[0]['suite']} {precision}: {len(chosen)} names, {total['cases']} cases; "
            f"raise before {total['before names']} ({total['before']} cases), "
            f"after {total['after names']} ({total['after']} cases)"
        )
        if names := [row["name"] for row in chosen if row["after"]]:
            print(f"  after: {', '.join(names)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--precision", action="append", choices=DTYPES, help="default: both")
    parser.add_argument("--only", action="append", metavar="NAME", help="just this op, module or model")
    parser.add_argument("--samples", type=int, default=6, help="samples for each op or module")
    parser.add_argument("--time-limit", type=float, default=float("inf"), metavar="SECONDS")
    parser.add_argument("--before-only", action="store_true", help="plain autocast alone")
    parser.add_argument("--json", type=Path, help="write every failing case and its error here")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}, {options.device}")
    suites, rows = options.suite or list(SUITES), []
    deadline = time.monotonic() + options.time_limit
    for done, suite in enumerate(suites):
        found = sweep_suite(suite, options, (deadline - time.monotonic()) / (len(suites) - done))
        summarise(found)
        rows += found
        if options.json:
            options.json.write_text(json.dumps({"version": 1, "torch": torch.__version__, "rows": rows}))


if __name__ == "__main__":
    main()
