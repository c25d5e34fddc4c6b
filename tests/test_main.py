"""`python -m amp_nb`, in real processes."""

import json
import os
import signal
import subprocess
import sys

import pytest

from amp_nb.__main__ import main, read_arguments
from amp_nb.spec.request import Request
from tests.support import ROOT

SCRIPT = """\
import os, pickle, sys
import torch
import statistics  # its own, although amp_nb has imported the standard one

class Net(torch.nn.Linear):
    def forward(self, x):
        self.seen = (y := super().forward(x)).dtype
        return y

if __name__ == "__main__":
    net = model = pickle.loads(pickle.dumps(Net(4, 4)))
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    print(net.seen, sys.argv[1:], statistics.VALUE)
    os.chdir("code")
    exec(sys.argv[1])
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(SCRIPT)
    (tmp_path / "code" / "statistics.py").write_text("VALUE = 7")

    def run(ending, *own, launcher=()):
        ours = ["-m", "amp_nb", "bf16", "--device", "cpu", "--report", "report.json"]
        done = subprocess.run(
            [sys.executable, *launcher, *ours, "code/train.py", ending, *own],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert (tmp_path / "report.json").exists(), done.stderr
        return done, json.loads((tmp_path / "report.json").read_text())

    return run


def test_a_script_keeps_its_arguments_imports_stdout_and_status(run):
    done, report = run("sys.exit(3)", "--help", "fp16")
    assert (done.returncode, done.stdout) == (3, "torch.bfloat16 ['sys.exit(3)', '--help', 'fp16'] 7\n")
    assert "bf16 on cpu" in done.stderr
    assert (report["precision"], report["steps"], report["status"]) == ("bf16", 3, "error")


def test_an_error_shows_only_the_scripts_frames(run):
    done, report = run("1 / 0")
    assert done.returncode == 1
    assert 'train.py", line 22' in done.stderr
    assert "__main__.py" not in done.stderr
    assert report["error"].startswith("ZeroDivisionError")


CTRL_C_THEN_SIGTERM = """
import asyncio, signal
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
async def work():
    try:
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(60)
    except asyncio.CancelledError:
        print("cancelled", flush=True)
asyncio.run(work())
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="asyncio.run handles Ctrl-C from Python 3.11")
def test_signals_act_as_in_plain_python_and_leave_a_report(run, tmp_path):
    (tmp_path / "statistics.py").write_text("raise SystemExit('only the folder of the script is searched')")
    done, report = run(CTRL_C_THEN_SIGTERM)
    assert (done.returncode, done.stdout.endswith("cancelled\n")) == (-signal.SIGTERM, True), done.stderr
    assert (report["steps"], report["status"]) == (3, "interrupted")


@pytest.mark.slow
def test_under_torchrun_only_the_first_rank_reports(run):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    done, report = run("torch.distributed.destroy_process_group(); sys.exit(0)", launcher=launcher)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("torch.bfloat16") == 2
    assert done.stderr.count("steps 3") == 1
    assert (report["steps"], report["status"]) == (3, "ok")


@pytest.mark.parametrize(
    ("line", "settings", "argv"),
    [
        ("train.py bf16", "auto", "train.py bf16"),
        (
            "fp16 --keep-fp32 head.py --fused train.py --fused",
            "fp16 --keep-fp32 head.py --fused",
            "train.py --fused",
        ),
        ("debug --report=r.json 16 -- train -x", "16", "train -x"),
        ("bf16 bin/train", "bf16", "bin/train"),
    ],
)
def test_the_script_ends_our_arguments(line, settings, argv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bf16").mkdir()
    invocation = read_arguments(line.split())
    assert invocation.command.request(Request()).arguments() == settings
    assert invocation.argv == argv.split()


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("", "No script"),
        ("bf61 train.py", "Did you mean bf16?"),
        ("bf16 missing.py", "Cannot read missing.py"),
        ("--epochs 3 train.py", "--help lists"),
        ("compare train.py", "needs a notebook"),
        ("--nproc 2 train.py", "torchrun"),
        ("--report nowhere/r.json train.py", "Cannot write"),
        ("--report train.py other.py", "needs a file name"),
        ("bf16 -m train", "not a module"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(line, says, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 2
    assert says in capsys.readouterr().err


def test_help(capsys):
    assert main(["bf16", "--help"]) == 0
    assert "--keep-fp32" in capsys.readouterr().out
