"""What %%amp costs and gains, as ratios within one run. docs/performance.md has the method and the figures.

python benchmarks/run.py [quick] [overhead] [peers] [tune] [emulate] [load] [--device cpu|cuda|xla]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import common
import loops
import torch
from common import Clock, interleaved, ratio, table
from race import amp_nb_device, race, step_seconds

import amp_nb


def milliseconds(times):
    return f"{1000 * statistics.median(times):.2f} ms"


TINY = {"tiny MLP": lambda: common.mlp(16)}
ACCUMULATING = {"tiny MLP of 62 tensors, 4 passes a step": lambda: common.mlp(16, 30, passes=4)}


def quick(device, rounds):
    """The tiny MLPs of `overhead`, where amp_nb's own cost shows most."""
    overhead_table({**TINY, **ACCUMULATING}, device, rounds)


def overhead(device, rounds):
    """%%amp with its live view, and the decorator, over hand-written autocast and GradScaler."""
    gpu = device == "cuda"
    size = (512, 5, 64, 256) if gpu else (32, 5, 2, 16)
    cases = {
        **TINY,
        "wide MLP": lambda: common.mlp(8192, 4, 4096) if gpu else common.mlp(256, 3, 64),
        **ACCUMULATING,
        "transformer of 63 tensors, 4 passes a step": lambda: replace(common.transformer(*size), passes=4),
    }
    overhead_table(cases, device, rounds)


def overhead_table(cases, device, rounds):
    rows = []
    for name, make in cases.items():
        for precision in ("bf16", "fp16") if device != "xla" else ("bf16",):
            contenders = {"hand": (loops.by_hand, precision), "magic": (loops.with_magic, precision)}
            if make().passes == 1:
                contenders["decorator"] = loops.with_decorator, precision
            # A thousand steps or more, as a run's one-off work would otherwise weigh most on a slow machine.
            times = race(contenders, make, device, rounds, 2.0 if name in TINY else 0.6)
            cells = [
                ratio(times[each], times["hand"]) if each in times else "" for each in ("magic", "decorator")
            ]
            rows.append([name, precision, milliseconds(times["hand"]), *cells])
    table(["model", "precision", "by hand", "`%%amp`", "`@amp_nb.amp()`"], rows)


def kept_bytes(loop, make, device):
    """The device's peak on a GPU. Elsewhere, what one forward pass keeps for backward."""
    problem = make().to(device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        loop(problem, Clock(problem, 1, device), "bf16", device)
        return torch.cuda.max_memory_allocated()
    weights, kept = {weight.data_ptr() for weight in problem.model.parameters()}, {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loop(problem, [(problem.x, problem.y)], "bf16", device)
    return sum(
        tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights
    )


def peers(device, rounds):
    """Step time and memory in bf16, over hand-written autocast."""
    gpu = device == "cuda"
    cases = {
        **TINY,
        "ResNet-18": lambda: common.resnet(128, 224) if gpu else common.resnet(2, 32),
        "transformer": lambda: (
            common.transformer(512, 6, 64, 256) if gpu else common.transformer(32, 2, 4, 16)
        ),
        "one layer 50 times": lambda: common.reused(2048, 64) if gpu else common.reused(64, 2),
    }
    if device == "cpu" and "bf16" not in amp_nb.detect(device).native:
        del cases["ResNet-18"]  # each step would take seconds
        cases["conv net"] = lambda: common.conv_net(8, 4, 16)
    # On XLA, accelerate and Fabric accept only a real TPU.
    known = {"accelerate": loops.with_accelerate, "lightning": loops.with_fabric} if device != "xla" else {}
    present = {name: loop for name, loop in {**known, "ignite": loops.with_ignite}.items() if find_spec(name)}
    contenders = {"hand": loops.by_hand, "`%%amp`": loops.with_magic, **present}
    names = list(contenders)[1:]
    speed, memory = [], []
    for case, make in cases.items():
        times = race({name: (loop, "bf16") for name, loop in contenders.items()}, make, device, rounds, 0.5)
        speed.append(
            [case, milliseconds(times["hand"]), *(ratio(times[name], times["hand"]) for name in names)]
        )
        if device != "xla":
            sizes = interleaved(
                {name: partial(kept_bytes, loop, make, device) for name, loop in contenders.items()}, 1
            )
            hand = sizes["hand"][0]
            memory.append(
                [case, f"{hand / 2**20:.3g} MiB", *(f"{sizes[name][0] / hand:.2f}" for name in names)]
            )
    names = [name.replace("lightning", "Fabric") for name in names]
    table(["step time", "by hand", *names], speed)
    if memory:
        table(["memory", "by hand", *names], memory)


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
        problem = make().to(amp_nb_device(device))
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


GROUPS = {group.__name__: group for group in (quick, overhead, peers, tune, emulate, load)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", help=f"from {', '.join(GROUPS)}; by default all that suit the device"
    )
    parser.add_argument("--device", choices=["cpu", "cuda", "xla"], help="by default each that is present")
    parser.add_argument("--rounds", type=int, default=15, help="at most; a slow machine runs fewer")
    parser.add_argument(
        "--cpu-time", action="store_true", help="not wall time, for a CPU that is also busy with other work"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no group named {unknown.pop()}; choose from {', '.join(GROUPS)}")
    if arguments.device is None:
        # A process each, since torch_xla patches torch for good.
        for device in ["cpu", *["cuda"] * torch.cuda.is_available(), *["xla"] * bool(find_spec("torch_xla"))]:
            environ = {"PJRT_DEVICE": "CPU", **os.environ} if device == "xla" else None
            subprocess.run([sys.executable, *sys.argv, "--device", device], check=True, env=environ)
        return
    warnings.simplefilter("ignore")
    if arguments.cpu_time:
        Clock.read = time.process_time
    if arguments.device != "xla":
        sys.modules["torch_xla"] = None  # or Lightning would have it query the cloud's metadata server
    suited = {"cpu": list(GROUPS)[1:], "cuda": ["overhead", "peers", "tune"], "xla": ["peers"]}[
        arguments.device
    ]
    print(common.describe(arguments.device), end="\n\n")
    for name in arguments.groups or suited:
        print(GROUPS[name].__doc__, end="\n\n")
        start = time.perf_counter()
        GROUPS[name](arguments.device, arguments.rounds)
        print(f"({name} took {time.perf_counter() - start:.0f} s)", end="\n\n")


if __name__ == "__main__":
    main()
