import io
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import amp_nb
from tests.support import ROOT, codes, mlp, regression, same_bits, torch_state, train, weights

SCRIPT = """
import sys, time, torch, amp_nb
model = torch.nn.Linear(2, 1)
with amp_nb.amp(torch.bfloat16):
    for _ in range(4):
        model(torch.ones(2)).sum().backward()
        time.sleep(0.15)
assert "IPython" not in sys.modules
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pty")
def test_a_terminal_gets_one_rewritten_line_and_a_summary():
    import os
    import pty

    reader, terminal = pty.openpty()
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, stderr=terminal, cwd=ROOT, env=environ
    )
    live = os.read(reader, 65536).decode()
    assert done.returncode == 0, live
    assert live.count("\r") > 2
    assert "\n" not in live[live.index("\r\x1b[K") :]
    assert b"bf16 on cpu" in done.stdout


def test_a_decorated_step_keeps_its_scale_and_report(capsys):
    model, other, (x, y) = mlp(), mlp(), regression()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), torch_state()

    @amp_nb.amp("fp16")
    def step(x, y):
        """One step."""
        return train(model, x, y, 1, optimizer)

    for _ in range(6):
        loss = step(x, y)
        assert torch_state() == before
    assert capsys.readouterr().out == ""
    report = amp_nb.last_report()
    assert report is step.run.report
    assert (report.steps, report.loss, len(amp_nb.history()), step.__doc__) == (6, loss, 1, "One step.")
    with amp_nb.amp("fp16") as run:
        train(other, x, y, 6)
    assert same_bits(weights(model), weights(other))
    assert (report.loss_scale, report.ops) == (run.report.loss_scale, run.report.ops)


def test_a_busy_step_function_is_idle_between_calls_and_gone_once_its_report_is_read():
    model, (x, y), before = mlp(), regression(), torch_state()
    step = amp_nb.amp("fp16", loss_scale=1024)(train)
    for _ in range(20):
        step(model, x, y, 1)
    between = train(other := mlp(), x, y), weights(other)
    after = mlp()
    assert step.run.report.steps == 20
    assert torch_state() == before
    assert between[0] == train(after, x, y)
    assert same_bits(between[1], weights(after))


def test_a_decorated_loop_shows_its_summary(capsys):
    amp_nb.amp(train)(mlp(), *regression(), 10)
    assert "steps 10" in capsys.readouterr().out


def test_a_block_inside_a_loop_does_not_print_each_time(capsys):
    model, (x, y) = mlp(), regression()
    for _ in range(6):
        with amp_nb.amp("fp32"):
            train(model, x, y, 1)
    printed = capsys.readouterr()
    assert printed.out.count("fp32 on cpu") == 1
    assert printed.err.count("around the loop") == 1


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: amp_nb.amp("bf61"), "Did you mean bf16"),
        (lambda: amp_nb.amp(keep_fp23=[]), "Did you mean keep_fp32"),
        (lambda: amp_nb.amp(scaler=1024), "GradScaler"),
        (lambda: amp_nb.amp(nproc=2), "torchrun"),
        (lambda: amp_nb.amp()(lambda: (yield)), "with amp_nb.amp"),
        (lambda: amp_nb.amp().report, "not started"),
    ],
)
def test_bad_arguments(call, advice):
    with pytest.raises(amp_nb.AmpError, match=advice):
        call()


def test_a_second_thread_cannot_start_a_run_of_its_own():
    errors, refused = [], amp_nb.amp("fp32")

    def other():
        try:
            refused.__enter__()
        except amp_nb.AmpError as error:
            errors.append(str(error))

    with amp_nb.amp("fp32"):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
    assert "one run at a time" in errors[0]
    with pytest.raises(amp_nb.AmpError, match="has not started"):
        _ = refused.report


def test_the_users_scaler_is_used_and_kept_up_to_date():
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
    with amp_nb.amp("fp16", scaler=scaler) as run:
        train(mlp(), *regression(), 5)
    assert scaler.get_scale() == run.report.loss_scale == 16
    with amp_nb.amp("bf16", scaler=scaler) as run:
        train(mlp(), *regression(), 2)
    assert "scaler-unused" in {finding.code for finding in run.report.warnings}
    assert scaler.get_scale() == 16


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def bumpy_steps(model, optimizer, steps):
    x, y = regression()
    for step in steps:
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) * (300 if step in (2, 3, 7) else 0.01 if step else 1)).backward()
        optimizer.step()


def test_a_resumed_run_is_bit_identical():
    def fresh():
        model = mlp()
        return model, torch.optim.Adam(model.parameters(), lr=0.05)

    whole = fresh()
    with amp_nb.amp("fp16") as unbroken:
        bumpy_steps(*whole, range(10))
    first = fresh()
    with amp_nb.amp("fp16") as run:
        bumpy_steps(*first, range(5))
        saved = through_a_file([each.state_dict() for each in (*first, run)])
    second, run = fresh(), amp_nb.amp("fp16")
    for each, state in zip((*second, run), saved, strict=True):
        each.load_state_dict(state)
    with run:
        bumpy_steps(*second, range(5, 10))
    assert unbroken.report.skipped_steps > 1
    assert same_bits(weights(second[0]), weights(whole[0]))
    assert run.state_dict() == unbroken.state_dict()


def test_the_kernel_wide_state_resumes_the_next_fp16_run():
    with amp_nb.amp("fp16") as first:
        bumpy_steps(model := mlp(), torch.optim.SGD(model.parameters()), range(4))
    amp_nb.load_state_dict(through_a_file(amp_nb.state_dict()))
    with amp_nb.amp("fp16") as second:
        train(mlp(), *regression(), 1)
    assert second.report.loss_scale == first.report.loss_scale


def test_state_from_bf16_or_a_gradscaler_loads():
    with amp_nb.amp("bf16") as bf16:
        train(mlp(), *regression(), 1)
    scales = []
    for state in (
        bf16.state_dict(),
        torch.amp.GradScaler("cpu", enabled=False).state_dict(),
        torch.amp.GradScaler("cpu", 2.0).state_dict(),
    ):
        with amp_nb.amp("fp16") as run:
            run.load_state_dict(through_a_file(state))
            train(mlp(), *regression(), 1)
        scales.append(run.report.loss_scale)
        assert not codes(run.report) - {"slow-hardware"}
    assert scales[0] == scales[1] > scales[2] == 2


STATE_1 = {
    "format_version": 1,
    "scale": 64.0,
    "known": True,
    "clean_passes": 3,
    "checked": ["MseLossBackward0 4 True"],
    "growth_interval": 2000,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
}
REPORT_1 = {"format_version": 1, "precision": "bf16", "device": "cpu", "losses": [[1, 0.5], [2, None]]}


def test_version_1_formats_open():
    run = amp_nb.amp("fp16")
    run.load_state_dict(STATE_1)
    assert run.state_dict() == STATE_1
    assert amp_nb.Report.from_dict(REPORT_1).to_dict().items() >= REPORT_1.items()


@pytest.mark.parametrize(
    ("load", "data", "advice"),
    [
        (amp_nb.load_state_dict, {**STATE_1, "format_version": 99}, "Upgrade amp_nb"),
        (amp_nb.load_state_dict, {**STATE_1, "scale": float("nan")}, "damaged"),
        (amp_nb.load_state_dict, {**STATE_1, "scale": "high"}, "damaged"),
        (amp_nb.load_state_dict, {"format_version": 1, "scale": 8}, "damaged"),
        (amp_nb.load_state_dict, mlp().state_dict(), "no format version"),
        (amp_nb.load_state_dict, None, "no format version"),
        (amp_nb.Report.from_dict, {**REPORT_1, "format_version": 99}, "Upgrade amp_nb"),
        (amp_nb.Report.from_dict, {**REPORT_1, "modules": [3]}, "damaged"),
        (amp_nb.Report.from_dict, {"format_version": 1}, "damaged"),
    ],
)
def test_newer_or_damaged_data_gets_a_clear_error(load, data, advice):
    with pytest.raises(amp_nb.AmpError, match=advice):
        load(data)
