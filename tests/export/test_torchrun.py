"""`%%amp export --nproc N` writes a script that trains under torchrun."""

import re
import socket
import subprocess
import sys
from os import environ
from textwrap import dedent

import pytest
import torch

from amp_nb.export import export
from amp_nb.spec.errors import AmpError
from tests.support.export import PLAIN, SETUP, exported, plan_for, run

EARLIER = """
    import torch
    import torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    WIDTH = 8

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH)])
            self.head = nn.Linear(WIDTH, 3)

        def forward(self, x):
            for block in self.blocks:
                x = block(x).tanh()
            return self.head(x)

    def train(model, loader, opt):
        for step, (x, y) in enumerate(loader):
            opt.zero_grad()
            # In fp16 the first row overflows, on one process only.
            weights = 1 + 1e5 * (x[:, 0] == 7)
            loss = (F.cross_entropy(model(x), y, reduction="none") * weights).mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
        return len(x), step + 1
"""
CELL = """
    torch.manual_seed(1)
    inputs, labels = torch.randn(32, 4), torch.randint(3, (32,))
    inputs[0, 0] = 7
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=8)
    model = Net()
    opt = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(2):
        rows, steps = train(model, loader, opt)
    with torch.no_grad():
        evaluated = sum(len(model(x)) for x, _ in loader)
    print("trained", rows, steps, evaluated)
    torch.save(model.state_dict(), "NAME.pt")
"""
BATCH_NORM = (
    SETUP.replace("nn.Tanh()", "nn.BatchNorm1d(8)").replace("batch_size=4", "batch_size=8, shuffle=True")
    + PLAIN
    + "model.eval()\nwith torch.no_grad():\n    print('score', model(inputs).sum().item(), file=sys.__stdout__)\n"
).replace("import torch\n", "import sys, torch\n", 1)
# They come last, as a script that fails leaves its hooks in place.
FAULTY = {
    "faulty_sampler.py": ("loader = DataLoader(inputs, sampler=[0])\n" + PLAIN, "no sampler of its own"),
    "faulty_size.py": ("loader = DataLoader(inputs, batch_size=3)\n" + PLAIN, "a multiple of"),
    "faulty_weight.py": (
        "heat = torch.ones(3, requires_grad=True)\nopt.add_param_group({'params': heat})\n"
        + PLAIN.replace("model(x)", "model(x) * heat"),
        "weights differ",
    ),
}
TOLERANCES = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}
RUNS = [("ddp", "fp32"), ("ddp", "fp16"), ("fsdp", "bf16"), ("fsdp", "fp16")]

# Starting torch is most of the cost, so each node runs every script in one process. The group is kept
# between them, because torchrun's store cannot host a second default group.
DRIVER = """
import os, runpy, sys, torch.distributed as dist
start, stop = dist.init_process_group, dist.destroy_process_group
dist.init_process_group = lambda *args: dist.is_initialized() or start(*args)
dist.destroy_process_group = lambda: None
for script in sys.argv[1:]:
    try:
        runpy.run_path(script, run_name="__main__")
    except (RuntimeError, ValueError) as error:
        if "faulty" not in script:
            raise
        print(script, error, file=sys.__stdout__)
dist.barrier()
stop()
assert "amp_nb" not in sys.modules
sys.__stdout__.flush()
os._exit(0)  # torch's own threads can abort the process while Python shuts down
"""


def code_for(name, precision, **options):
    scale = {"loss_scale": 1024} if precision == "fp16" else {}
    return exported(CELL.replace("NAME", name), precision, run(EARLIER), to_file=True, **scale, **options)


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    (folder / "driver.py").write_text(DRIVER)
    scripts = [f"{strategy}_{precision}.py" for strategy, precision in RUNS]
    for script, (strategy, precision) in zip(scripts, RUNS, strict=True):
        (folder / script).write_text(code_for(script[:-3], precision, nproc=2, strategy=strategy))
    for strategy in ("ddp", "fsdp"):
        scripts.append(f"{strategy}_norm.py")
        (folder / scripts[-1]).write_text(exported(BATCH_NORM, nproc=2, strategy=strategy))
    for name, (cell, _) in FAULTY.items():
        scripts.append(name)
        (folder / name).write_text(exported(SETUP + cell, nproc=2))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    nodes = [
        subprocess.Popen(
            [*command, f"--node-rank={rank}", "driver.py", *scripts],
            cwd=folder,
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        second = nodes[1].communicate(timeout=240)
        assert nodes[1].returncode == 0, second[1]  # the first would wait five minutes for it
        outputs = [nodes[0].communicate(timeout=60), second]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], "".join(errors for _, errors in outputs)
    return folder, [printed for printed, _ in outputs]


@pytest.mark.parametrize("strategy, precision", RUNS)
@pytest.mark.slow
def test_two_nodes_on_half_batches_match_one_process(two_nodes, monkeypatch, strategy, precision):
    folder, _ = two_nodes
    monkeypatch.chdir(folder)
    alone = run(code_for("alone", precision))["model"].state_dict()
    together = torch.load(f"{strategy}_{precision}.pt")
    torch.testing.assert_close(together, alone, rtol=0, atol=TOLERANCES[precision])


@pytest.mark.slow
def test_training_is_sharded_evaluation_is_whole_and_only_rank_0_prints(two_nodes):
    _, (first, second) = two_nodes
    assert first.count("trained 4 4 32\n") == len(RUNS)
    assert "trained" not in second


@pytest.mark.slow
def test_with_batch_norm_every_process_evaluates_the_same_model(two_nodes):
    first, second = (
        [line for line in text.splitlines() if line.startswith("score")] for text in two_nodes[1]
    )
    assert len(first) == 2
    assert first == second


@pytest.mark.slow
def test_a_script_that_would_drift_ends_with_the_reason(two_nodes):
    for name, (_, words) in FAULTY.items():
        assert all(re.search(f"{name} .*{words}", printed) for printed in two_nodes[1])


def test_a_gpu_script_picks_its_device_and_nccl():
    code = exported("device = amp_nb.device()\n" + SETUP + PLAIN, device="cuda", nproc=2)
    assert (
        'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))\ntorch.distributed.init_process_group("nccl")'
        in code
    )
    assert 'device = torch.device("cuda")' in code


def test_the_loader_under_a_progress_bar_is_sharded():
    cell = SETUP + "from tqdm import tqdm\nbar = tqdm(loader)\n" + PLAIN.replace("in loader", "in bar")
    assert "bar = tqdm(shard(loader))" in exported(cell, nproc=2)


def test_data_that_cannot_be_sharded_is_reported():
    cell = SETUP + PLAIN.replace("in loader", "in [(inputs, labels)]")
    assert "not sharded" in export(cell, plan_for("bf16", nproc=2)).notes[-1]


def test_variables_that_a_script_would_lack_are_named():
    with pytest.raises(AmpError, match="will not have loader, opt, criterion, model"):
        exported(PLAIN, namespace=run(SETUP), nproc=2)


def test_stopping_on_an_evaluation_is_allowed():
    cell = SETUP + "for epoch in range(9):\n" + "".join(f"    {line}\n" for line in PLAIN.splitlines())
    cell += "    loss = criterion(model(inputs), labels)\n    if loss < 0.1:\n        break\n"
    assert "ddp(model)(inputs)" in exported(cell, nproc=2)


@pytest.mark.parametrize(
    "cell, strategy, words",
    [
        (PLAIN + "    if loss.item() < 0.1:\n        break", "ddp", "differs between processes"),
        (PLAIN + "torch.optim.lr_scheduler.ReduceLROnPlateau(opt).step(loss)", "ddp", "differs between"),
        ("model.to('cuda:0')\n" + PLAIN, "ddp", "one GPU"),
        (PLAIN.replace("loss.backward()", "if len(y): loss.backward()"), "ddp", "one shard only"),
        (PLAIN + "best = copy.deepcopy(model)", "fsdp", "one shard only"),
        ("model(inputs)", "ddp", "nothing to spread"),
    ],
)
def test_what_would_hang_or_drift_is_refused(cell, strategy, words):
    with pytest.raises(AmpError, match=words):
        exported("import copy\n" + SETUP + dedent(cell), nproc=2, strategy=strategy)
