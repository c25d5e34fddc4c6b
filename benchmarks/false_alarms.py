"""Count the models of the sweep that the fp32 check does not pass, in training and in evaluation.

python benchmarks/false_alarms.py [--device cuda] [--emulate] [--suite torchvision] [--only NAME]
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--emulate", action="store_true", help="for a CPU without 16-bit instructions")
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: both")
    parser.add_argument("--only", action="append", metavar="NAME")
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}, {options.device}")
    for suite in options.suite or SUITES:
        statuses, names = Counter(), 0
        for name, build in SUITES[suite](options.device, 1):
            if options.only and name not in options.only:
                continue
            torch.manual_seed(0)
            names += 1
            for case in build():
                for precision in ("bf16", "fp16"):
                    report = checked(case, precision, options)
                    statuses[report.check.status] += 1
                    if report.check.status != "passed":
                        cure = report.cures and f"{len(report.cures)} modules, as {report.cures[0].reason}"
                        print(
                            f"  {name} {case.label} {precision}: {cure or report.check.message}", flush=True
                        )
        print(f"{suite}: {names} models, {statuses.total()} checks: {dict(statuses)}", flush=True)


if __name__ == "__main__":
    main()
