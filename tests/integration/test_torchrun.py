"""`amp_nb.amp(...)` in a user's own script, on two torchrun nodes that talk over loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support import ROOT

ROUNDING = {"fp32": 1e-6, "fp16": 2e-3, "bf16": 2e-2}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    started = []
    try:
        for node in (0, 1):
            with open(folder / f"{node}.log", "w") as log:
                arguments = [
                    f"--node-rank={node}",
                    str(ROOT / "tests/integration/torchrun_script.py"),
                    str(folder),
                ]
                started.append(subprocess.Popen(command + arguments, env=env, stdout=log, stderr=log))
        codes = [process.wait(timeout=280) for process in started]
    finally:
        for process in started:
            process.terminate()
            process.wait()
    logs = [(folder / f"{node}.log").read_text() for node in (0, 1)]
    assert codes == [0, 0], "\n".join(logs)
    return [{**json.loads((folder / f"{node}.json").read_text()), "log": logs[node]} for node in (0, 1)]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("case", ["fp32", "bf16", "fp16", "overflow 0", "overflow 1", "detour"])
@pytest.mark.slow
def test_ranks_agree_and_match_one_process(nodes, kind, case):
    first, second = (node[f"{kind} {case}"] for node in nodes)
    alone = nodes[1][f"alone {case}"]
    assert first == second
    assert first["skipped"] == alone["skipped"] == ([3] if "overflow" in case else [])
    assert first["weights"] == pytest.approx(alone["weights"], abs=ROUNDING.get(case, ROUNDING["fp16"]))


@pytest.mark.slow
def test_an_overflow_on_one_rank_lowers_the_scale_of_all(nodes):
    for kind in ("ddp", "fsdp"):
        for half in (0, 1):
            assert nodes[0][f"{kind} overflow {half}"]["scale"] == nodes[0][f"{kind} fp16"]["scale"] / 2


@pytest.mark.slow
def test_ranks_that_resume_differently_take_the_lower_scale(nodes):
    assert [node["resumed"] for node in nodes] == [1024, 1024]


@pytest.mark.slow
def test_a_cure_that_one_rank_needs_reaches_the_other(nodes):
    assert [node["cures"] for node in nodes] == [["module.0"], ["module.0"]]


@pytest.mark.slow
def test_no_rank_waits_for_one_that_does_something_else(nodes):
    assert [node["unrelated"] for node in nodes] == [2, 5]
    assert nodes[0]["uneven"] == nodes[1]["uneven"]


@pytest.mark.slow
def test_only_rank_0_prints_before_and_after_the_group_starts(nodes):
    assert "bf16 on cpu" in nodes[0]["log"] and "fp16 on cpu" in nodes[0]["log"]
    assert "on cpu" not in nodes[1]["log"] and "amp_nb:" not in nodes[1]["log"]
