"""A user's own DDP and FSDP2 script. Each rank writes down what happened, and test_torchrun.py judges it."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import amp_nb
from tests.support import DTYPES, mlp, regression, train

RANK = int(os.environ["RANK"])
X, Y = regression(rows=32)


def amp(precision, **options):
    return amp_nb.amp(precision, device="cpu", quiet=True, **options)


def wrap(kind, precision):
    model = mlp()
    if kind == "ddp":
        return DistributedDataParallel(model)
    if kind == "fsdp":
        policy = MixedPrecisionPolicy(DTYPES.get(precision), torch.float32)
        for part in (model[0], model):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    return model


@contextlib.contextmanager
def syncing(model, now):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(now)
    with model.no_sync() if hasattr(model, "no_sync") and not now else contextlib.nullcontext():
        yield


def flat(model):
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in weights]).tolist()


def accumulate(kind, precision, overflow_in=None, detour=False):
    """Two passes a step. Only rank 1 overflows, and only rank 0 makes the detour."""
    model = wrap(kind, precision)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    rows = slice(None) if kind == "alone" else slice(RANK, None, 2)
    with amp(precision) as run:
        for step in range(6):
            if detour and RANK == 0:
                (mlp()(X).mean() * 1e6).backward()
            optimizer.zero_grad()
            for half, (x, y) in enumerate(zip(X.chunk(2), Y.chunk(2), strict=True)):
                blows = (step, half) == (2, overflow_in) and (RANK == 1 or kind == "alone")
                with syncing(model, half == 1):
                    (nn.functional.mse_loss(model(x[rows]), y[rows]) * (1e30 if blows else 0.5)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    return {"weights": flat(model), "skipped": run.report.skipped_at, "scale": run.state_dict()["scale"]}


def uneven_inputs():
    model = wrap("ddp", "fp16")
    with amp("fp16"), model.join():
        train(model, X, Y, steps=2 + RANK)
    return flat(model)


def overflow_on_one_rank():
    """Only rank 1's batches are beyond fp16's range."""
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)))
    with amp("fp16") as run:
        train(model, X * (1e6 if RANK else 1), Y, steps=3)
    return [cure.module for cure in run.report.cures]


def main():
    with amp_nb.amp("bf16", device="cpu"):
        train(mlp(), X, Y)
    found = {}
    with amp("fp16") as run:  # the group starts inside the block, and the ranks resume differently
        dist.init_process_group("gloo")
        run.load_state_dict(torch.amp.GradScaler("cpu", init_scale=2.0 ** (10 + RANK)).state_dict())
        train(wrap("ddp", "fp16"), X, Y)
    found["resumed"] = run.report.loss_scale
    with amp("fp16") as run:
        train(mlp(), X, Y, steps=2 + 3 * RANK)
    found["unrelated"] = run.report.steps
    for kind in ("alone", "ddp", "fsdp"):
        for precision in ("fp32", "bf16", "fp16"):
            found[f"{kind} {precision}"] = accumulate(kind, precision)
        for half in (0, 1):
            found[f"{kind} overflow {half}"] = accumulate(kind, "fp16", overflow_in=half)
        found[f"{kind} detour"] = accumulate(kind, "fp16", detour=True)
    found["uneven"] = uneven_inputs()
    found["cures"] = overflow_on_one_rank()
    with amp_nb.amp("fp16", device="cpu"):
        train(wrap("ddp", "fp16"), X, Y)
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
