"""For each model of the sweep: what the rule adds to the saved activations, and what the fp32 check says.

python benchmarks/false_alarms.py [--device cuda] [--emulate] [--suite torchvision] [--only NAME] [--no-check]
"""

import argparse
import io
import sys
import warnings
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import torch
from sweep_cases import models

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import amp_nb

SUITES = {"transformers": models.text, "torchvision": models.vision}


def checked(case, precision, options):
    torch.manual_seed(0)
    run = amp_nb.amp(precision, device=options.device, emulate=options.emulate, quiet=True)
    with redirect_stderr(io.StringIO()), run:
        case.forward(torch.float32)
    return run.report


def saved_bytes(case, around):
    """What a training pass keeps for backward, without the weights."""
    kept = {}

    def pack(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    torch.manual_seed(0)
    with redirect_stderr(io.StringIO()), around, torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        case.forward(torch.float32)
    return sum(each.nbytes() for each in kept.values())


def saved_ratio(case, precision, options):
    """Over plain autocast's, which --no-heal gives with the same emulation."""
    given = {"device": options.device, "emulate": options.emulate, "check": False, "quiet": True}
    ours = saved_bytes(case, run := amp_nb.amp(precision, **given))
    try:
        return ours / saved_bytes(case, amp_nb.amp(precision, heal=False, **given)), run.report.protected
    except RuntimeError:  # plain autocast cannot run this model
        return None, ()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--emulate", action="store_true", help="for a CPU without 16-bit instructions")
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: both")
    parser.add_argument("--only", action="append", metavar="NAME")
    parser.add_argument("--no-check", action="store_true", help="measure only the saved activations")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}, {options.device}")
    for suite in options.suite or SUITES:
        statuses, names, ratios = Counter(), 0, []
        for name, build in SUITES[suite](options.device, 1):
            if options.only and name not in options.only:
                continue
            torch.manual_seed(0)
            names += 1
            for case in build():
                for precision in ("bf16", "fp16"):
                    ratio, protected = (
                        saved_ratio(case, precision, options) if case.label == "train" else (None, ())
                    )
                    ratios += [ratio] if ratio else []
                    if ratio and ratio > 1.02:
                        reasons = "; ".join(dict.fromkeys(each.reason for each in protected))
                        print(
                            f"  {name} {precision}: saves {ratio:.2f} times as much, for {reasons}",
                            flush=True,
                        )
                    if options.no_check:
                        continue
                    report = checked(case, precision, options)
                    statuses[report.check.status] += 1
                    if report.check.status != "passed":
                        cure = report.cures and f"{len(report.cures)} modules, as {report.cures[0].reason}"
                        print(
                            f"  {name} {case.label} {precision}: {cure or report.check.message}", flush=True
                        )
        print(f"{suite}: {names} models, {statuses.total()} checks: {dict(statuses)}", flush=True)
        within = sum(each <= 1.02 for each in ratios)
        print(f"  saved activations: {within} of {len(ratios)} within 1.02, and at most {max(ratios):.2f}")


if __name__ == "__main__":
    main()
