"""Step time of `%%amp --nproc N` against a hand-written DDP script, and what each takes to start.

    python benchmarks/distributed.py [--precision bf16] [--nproc 2] [--rounds 5] [--steps 60]

Both train the same model on the same global batches, and time their steps with the same lines. The order
alternates between rounds. The goal is a ratio of at most 1.05.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from IPython.core.interactiveshell import InteractiveShell

import amp_nb

SETUP = """
import statistics, time, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
layers = [each for _ in range(4) for each in (nn.Linear({width}, {width}), nn.GELU())]
model = nn.Sequential(*layers, nn.Linear({width}, 10))
data = TensorDataset(torch.randn({steps} * {batch}, {width}), torch.randint(10, ({steps} * {batch},)))
"""
FIGURES = "1000 * statistics.median(b - a for a, b in zip(marks[10:], marks[11:])), marks[0]"

CELL = f"""%%amp {{precision}} --nproc {{nproc}} --device {{device}} --quiet
model.to("{{device}}")
optimizer = torch.optim.AdamW(model.parameters())
marks = []
for x, y in DataLoader(data, {{batch}}, shuffle=True):
    marks.append(time.time())
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x.to("{{device}}")), y.to("{{device}}"))
    loss.backward()
    optimizer.step()
    loss.item()
figures = {FIGURES}
"""

SCRIPT = f"""{SETUP}
import json, os, sys, torch.distributed as dist
if "{{device}}" == "cuda":
    torch.cuda.set_device(int(os.environ["RANK"]))
dist.init_process_group(
    "nccl" if "{{device}}" == "cuda" else "gloo", sys.argv[1], rank=int(os.environ["RANK"]), world_size={{nproc}}
)
model = nn.parallel.DistributedDataParallel(model.to("{{device}}"))
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("{{device}}", enabled="{{precision}}" == "fp16")
dtype = torch.float16 if "{{precision}}" == "fp16" else torch.bfloat16
marks = []
for x, y in DataLoader(data, {{batch}} // {{nproc}}, sampler=torch.utils.data.DistributedSampler(data)):
    marks.append(time.time())
    optimizer.zero_grad()
    with torch.autocast("{{device}}", dtype, enabled="{{precision}}" != "fp32"):
        loss = nn.functional.cross_entropy(model(x.to("{{device}}")), y.to("{{device}}"))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    loss.item()
if dist.get_rank() == 0:
    print(json.dumps([{FIGURES}]))
dist.destroy_process_group()
"""


def by_hand(settings: dict) -> tuple[float, float]:
    """Started with no launcher, so its start-up is the least that fresh processes can take."""
    threads = max(1, torch.get_num_threads() // settings["nproc"])
    env = {
        **os.environ,
        "OMP_NUM_THREADS": str(threads),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", SCRIPT.format(**settings), Path(folder, "store").as_uri()]
        began = time.time()
        ranks = [
            subprocess.Popen(command, env={**env, "RANK": str(rank)}, stdout=subprocess.PIPE, text=True)
            for rank in range(settings["nproc"])
        ]
        try:
            outputs = [rank.communicate(timeout=900)[0] for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    step_ms, first_step = json.loads(outputs[0].splitlines()[-1])
    return step_ms, first_step - began


def with_magic(settings: dict) -> tuple[float, float]:
    shell = InteractiveShell.instance()
    shell.run_cell(SETUP.format(**settings)).raise_error()
    began = time.time()
    shell.run_cell(CELL.format(**settings)).raise_error()
    step_ms, first_step = shell.user_ns["figures"]
    return step_ms, first_step - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "fp16"])
    for name, default in {"nproc": 2, "rounds": 5, "steps": 60, "width": 512, "batch": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = vars(parser.parse_args())
    if settings["steps"] < 20:
        parser.error("--steps must be 20 or more, since the first 10 warm up")
    settings["device"] = "cuda" if torch.cuda.device_count() >= settings["nproc"] else "cpu"
    InteractiveShell.instance().run_line_magic("load_ext", "amp_nb")
    print(f"{amp_nb.detect(settings['device']).device_name}, torch {torch.__version__}, {settings}")
    print("round  DDP ms  %%amp ms  ratio  DDP start-up s  %%amp start-up s")
    ratios = []
    for number in range(settings["rounds"]):
        order = (by_hand, with_magic) if number % 2 else (with_magic, by_hand)
        results = {run: run(settings) for run in order}
        (plain, plain_start), (ours, our_start) = results[by_hand], results[with_magic]
        ratios.append(ours / plain)
        print(f"{number:5} {plain:7.2f} {ours:9.2f} {ratios[-1]:6.3f} {plain_start:15.1f} {our_start:17.1f}")
    print(f"median ratio {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


if __name__ == "__main__":
    main()
