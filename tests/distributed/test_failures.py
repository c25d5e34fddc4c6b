"""A launch that is refused, fails or cannot be stopped leaves no process, and the kernel as it was."""

import os
from dataclasses import replace

import pytest

from amp_nb import AmpError
from amp_nb.distributed.processes import environment
from amp_nb.distributed.send import check
from amp_nb.spec.plan import make_plan
from amp_nb.spec.request import Request
from amp_nb.spec.runtime import Runtime

SETUP = """
import os, signal, subprocess, threading, time, torch.distributed as dist
model, losses = nn.Linear(2, 1), []
optimizer = torch.optim.Adam(model.parameters())
def look_up():
    return {}[os.environ['MY_TOKEN'] + ' is missing']
before, handler = model.weight.detach().clone(), signal.getsignal(signal.SIGTERM)
"""
CELL = """%%amp fp32 --nproc 2 {options}
with open(f"pids{{dist.get_rank()}}", "w") as file:
    print(os.getpid(), subprocess.Popen(["sleep", "300"]).pid, file=file)
for step in range(10**9):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    losses.append(step)
    if step == 3 and dist.get_rank() == {rank}:
        {trouble}
"""
TWO_GPUS = Runtime(device="cuda", native=("fp16",), device_count=2)


def is_running(pid):
    """A child whose parent was killed may stay a zombie for a while, which is not running."""
    state = os.popen(f"ps -o stat= -p {pid}").read().strip()
    return bool(state) and not state.startswith("Z")


def fail(kernel, trouble, rank=1, options="", **how):
    kernel.ok(SETUP)
    reply = kernel.run(CELL.format(trouble=trouble, rank=rank, options=options), **how)
    assert reply.status == "error"
    pids = [pid for rank in (0, 1) for pid in (kernel.folder / f"pids{rank}").read_text().split()]
    assert len(pids) == 4 and not any(map(is_running, pids))
    assert kernel.get("(torch.equal(model.weight, before), len(optimizer.state), losses)") == (True, 0, [])
    assert kernel.get("('step' in globals(), signal.getsignal(signal.SIGTERM) is handler)") == (False, True)
    return reply


@pytest.mark.slow
def test_rank_that_raises(kernel):
    reply = fail(kernel, "look_up()", options="--env MY_TOKEN=hunter22")
    assert reply.error == "RankError" and "Rank 1 raised KeyError: '*** is missing'" in reply.traceback
    assert "line 9" in reply.traceback and "{}[os.environ" in reply.traceback
    assert "hunter22" not in reply.traceback + str(kernel.report())
    assert "amp_nb/" not in reply.traceback
    assert (kernel.report()["status"], kernel.report()["steps"]) == ("error", 4)


@pytest.mark.slow
def test_rank_that_is_killed(kernel):
    assert "Rank 1 was killed by SIGKILL" in fail(kernel, "os.kill(os.getpid(), signal.SIGKILL)").traceback


@pytest.mark.slow
def test_rank_that_hangs(kernel):
    reply = fail(kernel, "time.sleep(300)", options="--env AMP_NB_TIMEOUT=3")
    assert "Timed out: rank 1 made no progress for 3 s" in reply.traceback and "line 9" in reply.traceback


@pytest.mark.slow
def test_rank_that_leaves_the_loop_alone(kernel):
    assert "Rank 1 ended the cell while rank 0 still trains" in fail(kernel, "break").traceback


@pytest.mark.slow
def test_stop_that_cannot_bring_the_training_back_says_so(kernel):
    """Rank 0 never comes back to the loop. The kernel's notice makes the test press Stop a second time."""
    reply = fail(
        kernel, "time.sleep(1); print('Press Stop'); time.sleep(300)", rank=0, interrupt_on="Press Stop"
    )
    assert reply.error == "KeyboardInterrupt" and "Press Stop again" in reply.stderr
    report = kernel.report()
    assert (report["status"], report["findings"][0]["code"]) == ("interrupted", "training-lost")
    assert "training is lost" in " ".join(reply.text.split())


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("--nproc 2\nprint(lock, model)", "other processes: lock (cannot pickle"),
        ("--nproc 2\nuses_lock()", "other processes: lock (cannot pickle"),
        ("--nproc 2\nnext(rows)", "other processes: rows (cannot pickle 'generator'"),
        ("--nproc 2 --env AMP_NB_TIMEOUT=soon\n1", "is not a time"),
        ("--nproc 100000\n1", "more than this machine has cores for"),
        ("bf16-true --nproc 2 --strategy fsdp\n1", "keeps the weights in fp32"),
    ],
)
def test_refused_before_anything_starts(kernel, cell, message):
    kernel.ok(f"{SETUP}\nlock, rows = threading.Lock(), (x for x in 'a')\ndef uses_lock(): return lock")
    reply = kernel.run(f"%%amp {cell}")
    assert reply.status == "error" and message in reply.stderr and not reply.frames


def test_more_processes_than_gpus():
    check(make_plan(Request(nproc=2), TWO_GPUS))
    with pytest.raises(AmpError, match=r"this runtime has 2\. Use --nproc 2, or add --device cpu"):
        check(make_plan(Request(nproc=3), TWO_GPUS))
    with pytest.raises(AmpError, match=r"has 1\. Leave out --nproc"):
        check(make_plan(Request(nproc=2), replace(TWO_GPUS, device_count=1)))


def test_each_rank_sees_one_of_the_kernels_gpus(monkeypatch):
    plan = make_plan(Request(nproc=2), TWO_GPUS)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert [environment(plan, rank)["CUDA_VISIBLE_DEVICES"] for rank in (0, 1)] == ["3", "5"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert environment(plan, 1)["CUDA_VISIBLE_DEVICES"] == "1"
