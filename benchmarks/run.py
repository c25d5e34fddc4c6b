"""What %%amp costs and gains, as ratios within one run. docs/performance.md has the method and the figures.

python benchmarks/run.py [llama] [real] [steps] [size] [tune] [emulate] [load] [--device cuda]
"""

import argparse
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import cells
import common
import loops
import torch
from common import Clock, interleaved, ratio, table
from race import race, step_seconds

import amp_nb


def milliseconds(times):
    return common.milliseconds(statistics.median(times))


def llama(device, rounds):
    """Whole cells on a Llama of 24 layers and width 16, over the hand-written cell."""
    cells.whole_cells(cells.llama_workloads(), device, rounds, seconds=40)


def real(device, rounds):
    """Whole cells on pretrained models, over the hand-written cell."""
    cells.whole_cells(cells.real_workloads(), device, rounds, seconds=20)


def size(device, rounds):
    """One call of a model of 20,000 modules, over the hand-written cell."""
    workload = cells.Workload("one call", cells.many_modules, torch.randn(2, 4), cells.ONE_CALL)
    cells.whole_cells([workload], device, rounds, seconds=10, bf16=dict(list(cells.BF16.items())[:2]))


def steps(device, rounds):
    """A steady training step of a tiny MLP, over hand-written autocast and GradScaler."""
    contenders = {
        "by hand": loops.by_hand,
        "`%%amp`": loops.with_magic,
        "`@amp_nb.amp()`": loops.with_decorator,
        "accelerate": loops.with_accelerate,
        "Fabric": loops.with_fabric,
    }
    rows = []
    for classes, precision in ((8, "bf16"), (2, "bf16"), (8, "fp16"), (8, "fp32")):
        # On a CPU, accelerate and Fabric do not run fp16 with a loss scale.
        names = list(contenders)[: None if precision == "bf16" else 3]
        make = partial(common.mlp, 16, classes=classes)
        times = race({name: (contenders[name], precision) for name in names}, make, device, rounds, 0.3, 20)
        reference = times.pop("by hand")
        ratios = (ratio(times[name], reference) if name in times else "" for name in list(contenders)[1:])
        rows.append([f"{precision}, {classes} outputs", milliseconds(reference), *ratios])
    table(["step", *contenders], rows)


def tune(device, rounds):
    """The line that tune prints, over the fastest hand-written fp32 or AMP loop."""
    gpu = device == "cuda"
    cases = {
        "conv net": lambda: common.conv_net(64, 256, 64) if gpu else common.conv_net(16, 32, 32),
        "transformer": lambda: (
            common.transformer(256, 4, 32, 64) if gpu else common.transformer(128, 2, 8, 16)
        ),
    }
    rows = []
    for name, make in cases.items():
        problem = make().to(device)
        interleaved(
            {"": partial(loops.with_magic, problem, Clock(problem, 99, device), "tune --budget 45s", device)},
            1,
        )
        line = amp_nb.last_report().best.replace(f" --device {device}", "")
        contenders = {each: (loops.by_hand, each) for each in ("fp32", *amp_nb.detect(device).native)}
        times = race({**contenders, "tuned": (loops.with_magic, line)}, make, device, rounds, 0.5)
        best = min(contenders, key=lambda each: statistics.median(times[each]))
        rows.append(
            [name, f"{best}, {milliseconds(times[best])}", f"`{line}`", ratio(times["tuned"], times[best])]
        )
    table(["model", "best by hand", "tuned line", "its time"], rows)


def emulate(device, rounds):
    """Step time over fp32's, with torch's own 16-bit kernels and with --emulate."""
    cases = {"MLP": lambda: common.mlp(512, 2, 256), "conv net": lambda: common.conv_net(16, 16, 32)}
    rows = []
    for name, make in cases.items():
        for precision in ("bf16", "fp16"):
            contenders = {
                "fp32": (loops.by_hand, "fp32"),
                "emulated": (loops.with_magic, f"{precision} --emulate"),
            }
            times = race(contenders, make, device, rounds, 0.3)
            real = step_seconds(loops.by_hand, make, precision, device, 2) / statistics.median(times["fp32"])
            rows.append(
                [
                    name,
                    precision,
                    milliseconds(times["fp32"]),
                    f"{real:.1f}",
                    ratio(times["emulated"], times["fp32"]),
                ]
            )
    table(["model", "precision", "fp32", "torch's kernels", "`--emulate`"], rows)


LOAD = """
import time, torch, IPython
shell = IPython.InteractiveShell.instance()
start = time.perf_counter()
shell.run_line_magic("load_ext", "amp_nb")
print(time.perf_counter() - start)
"""


def load(device, rounds):
    """What %load_ext adds to importing torch."""
    command = partial(subprocess.check_output, [sys.executable, "-c", LOAD], cwd=Path(__file__).parents[1])
    table(["`%load_ext amp_nb`"], [[milliseconds([float(command()) for _ in range(3)])]])


GROUPS = {group.__name__: group for group in (llama, real, steps, size, tune, emulate, load)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"from {', '.join(GROUPS)}; by default the first four")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=15, help="at most; a slow machine runs fewer")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no group named {unknown.pop()}; choose from {', '.join(GROUPS)}")
    warnings.simplefilter("ignore")
    if arguments.device == "cpu":
        Clock.read = time.process_time  # other work on the machine does not count
    sys.modules["torch_xla"] = None  # or Lightning would have it query the cloud's metadata server
    print(common.describe(arguments.device), end="\n\n")
    for name in arguments.groups or list(GROUPS)[:4]:
        print(GROUPS[name].__doc__, end="\n\n")
        start = time.perf_counter()
        GROUPS[name](arguments.device, arguments.rounds)
        print(f"({name} took {time.perf_counter() - start:.0f} s)", end="\n\n")


if __name__ == "__main__":
    main()
