"""`%amp on` and `%amp off`, in a real kernel."""

import pytest

SETUP = """\
from tests.support import mlp, regression, same_bits, torch_state, train, weights
from torch.utils.checkpoint import checkpoint
model, (x, y), seen = mlp(), regression(), []
model[0].register_forward_hook(lambda module, inputs, output: seen.append(str(output.dtype)))
before = torch_state()"""
BF16, FP32 = "torch.bfloat16", "torch.float32"


@pytest.fixture
def on(kernel):
    kernel.ok(SETUP)
    assert "%amp off" in kernel.ok("%amp on bf16").stdout
    yield kernel
    kernel.ok("%amp off")
    assert kernel.get("torch_state() == before")


def test_a_cell_that_runs_no_model_is_left_as_it_is(on):
    on.ok("last = amp_nb.last_report()")
    reply = on.ok(
        "other = nn.Linear(4, 4)\ntorch.optim.SGD(other.parameters(), lr=0.1).step()\n"
        "nn.MSELoss()(x, x)\nwith torch.inference_mode(): product = x @ other.weight\nproduct.dtype"
    )
    assert (reply.value, reply.frames, reply.stderr) == (FP32, [], "")
    assert on.get("amp_nb.last_report() is last")


@pytest.mark.parametrize(
    ("precision", "loop"),
    [
        ("bf16-true", "train(net, x, y)"),
        (
            "fp16",
            "opt = torch.optim.SGD(net.parameters(), lr=0.1)\ndef closure():\n    opt.zero_grad()\n"
            "    F.mse_loss(net(x), y).backward()\nfor _ in range(5): opt.step(closure=closure)",
        ),
        (
            "bf16",
            "train(lambda x: checkpoint(net, x, use_reentrant=False), x, y, 5, torch.optim.SGD(net.parameters(), 0.1))",
        ),
    ],
    ids=["plain", "closure", "checkpoint"],
)
def test_it_trains_exactly_as_the_cell_magic_does(on, precision, loop):
    on.ok(f"%amp on {precision}\nnet = mlp()")
    assert "steps 5" in on.ok(loop).text
    automatic = on.report()
    on.ok("first, net = weights(net), mlp()")
    on.ok(f"%%amp\n{loop}")
    assert on.get("same_bits(first, weights(net))")
    for key in ("precision", "cell", "steps", "loss", "loss_scale", "skipped_steps"):
        assert automatic[key] == on.report()[key]


@pytest.mark.parametrize("block", ["torch.inference_mode()", "torch.autocast('cpu')", "torch.device('cpu')"])
def test_a_run_may_start_inside_a_block(on, block):
    on.ok(f"with {block}:\n    model(x)\ntrain(model, x, y, 2)")
    assert set(on.get("seen")) == {BF16}
    assert on.get("str((x @ x.T).dtype)") == FP32


def test_a_block_that_switches_autocast_off_is_obeyed(on):
    results = []
    for line in ("%%amp", ""):
        on.ok(f"{line}\nwith torch.autocast('cpu', enabled=False):\n    inside = model[2](x.repeat(1, 2))")
        results.append(on.get("inside.tolist()"))
    assert results[0] == results[1]


def test_a_backward_pass_starts_the_run_too(on):
    on.ok("w = torch.ones(4, 1, requires_grad=True)\nfor _ in range(3): (loss := x @ w).sum().backward()")
    assert on.get("str(loss.dtype), amp_nb.last_report().steps") == (BF16, 3)


@pytest.mark.parametrize(
    "cell", ["%run -i script.py", "%%time\nmodel(x)", "await asyncio.sleep(0)\nmodel(x)"]
)
def test_other_ways_to_call_a_model(on, cell):
    (on.folder / "script.py").write_text("model(x)")
    on.ok("import asyncio")
    assert "bf16 on cpu" in on.ok(cell).text
    assert on.get("seen[-1]") == BF16


def test_the_cell_magic_and_a_with_block_win(on):
    on.ok("%%amp fp32\nmodel(x)")
    on.ok("with amp_nb.amp('fp32'): model(x)")
    assert set(on.get("seen")) == {FP32}
    on.ok("model(x)")
    assert on.get("seen[-1], [run.label for run in amp_nb.history()[-3:]]") == (
        BF16,
        ["fp32", "fp32", "bf16"],
    )


def test_off_and_on_take_effect_on_the_next_line(on):
    reply = on.ok("model(x); one = seen[-1]\n%amp off\nmodel(x); two = seen[-1]\n%amp on\nmodel(x)")
    assert "defaults to fp32" in reply.stdout
    assert on.get("one, two, seen[-1]") == (BF16, FP32, BF16)


def test_short_cells_print_one_line_and_leave_training_runs_in_the_history(on):
    assert len(on.ok("train(model, x, y)").text.splitlines()) > 1
    for _ in range(22):
        reply = on.ok("model(x);")
    assert (
        len(reply.frames) == len(reply.text.splitlines()) == 1 and "of matrix products in bf16" in reply.text
    )
    assert on.get("[run.step_kind for run in amp_nb.history()[-2:]]") == ["training", "evaluation"]


def test_an_error_ends_the_run(on):
    assert on.run("model(x); 1 / 0").error == "ZeroDivisionError"
    assert on.get("amp_nb.last_report().status, str((x @ x.T).dtype)") == ("error", FP32)


def test_a_model_that_it_cannot_reach_is_named(on):
    reply = on.ok("import threading\nt = threading.Thread(target=model, args=(x,)); t.start(); t.join()")
    assert "on another thread" in reply.stderr
    assert on.get("seen") == [FP32]


def test_several_processes_are_refused(on):
    assert "%%amp --nproc" in on.run("%amp on bf16 --nproc 2").stderr


def test_unloading_ends_it_and_says_so(on):
    assert "every cell" in on.ok("%amp info").text
    assert "%amp on has ended" in on.ok("%reload_ext amp_nb").stdout
    assert "every cell" not in on.ok("%amp info").text
    assert on.ok("model(x)").frames == []
    assert on.get("torch_state() == before")
