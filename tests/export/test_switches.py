"""The export follows --scope auto, writes the speed switches, and refuses a model that needed a cure."""

import pytest
import torch

import amp_nb
from amp_nb import AmpError
from amp_nb.export import export
from tests.support.export import PLAIN, SETUP, exported, plan_for, results, run
from tests.support.fragile_models import stack_of_blocks

BLOCKS = """
block = lambda: nn.Sequential(nn.Conv2d(1, 1, 1), nn.Dropout(0.2), nn.Tanh())
model = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), block(), block(), nn.Flatten(), nn.Linear(4, 3))
opt = torch.optim.Adam(model.parameters(), lr=0.1)
"""


def both(cell, precision="bf16", setup=SETUP, **options):
    code = exported(cell, precision, run(setup), **options)
    plain, kernel = run(code, run(setup)), run(setup)
    with amp_nb.amp(precision, device="cpu", quiet=True, **options):
        run(cell, kernel)
    return plain, kernel


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        ("out = model(inputs)\nscore = out @ out.T", torch.float32),
        ("score = F.normalize(model(inputs)) @ model(inputs).T", torch.float32),
        ("embed = lambda x: model(x)\nscore = embed(inputs) @ embed(inputs).T", torch.float32),
        ("hidden = model(inputs) @ model[2].weight\nscore = hidden @ torch.ones(8, 2)", torch.bfloat16),
    ],
)
def test_products_beside_the_model_are_cast_as_in_the_magic(cell, dtype):
    plain, magic = both(cell)
    assert plain["score"].dtype is magic["score"].dtype is dtype
    assert torch.equal(plain["score"], magic["score"])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "option", [{"fused": True}, {"channels_last": True}, {"recompute": True}, {"workers": 1}]
)
def test_a_switch_is_written_and_trains_as_the_magic_does(option, precision):
    option = {**option, "loss_scale": 1024} if precision == "fp16" else option
    plain, magic = both(PLAIN, precision, SETUP + BLOCKS, **option)
    torch.testing.assert_close(results(plain), results(magic), rtol=0, atol=1e-5)
    applied = {
        "fused": plain["opt"].param_groups[0]["fused"],
        "channels_last": plain["model"][1][0]._forward_pre_hooks,
        "recompute": "forward" in vars(plain["model"][1]),
        "workers": plain["loader"].num_workers,
    }
    assert [name for name, value in applied.items() if value] == list(option)[:1]


def test_compile_is_written(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda model: compiled.append(model) or model)
    kernel = run(exported(PLAIN, "bf16", run(SETUP), compile=True), run(SETUP))
    assert compiled == [kernel["model"]]


def test_a_cured_model_is_refused_in_that_precision():
    kernel = run(SETUP)
    kernel["model"], x, _ = stack_of_blocks(loud=(1,))
    with amp_nb.amp("fp16", device="cpu", quiet=True):
        kernel["model"](x)
    with pytest.raises(AmpError, match="moved to fp32"):
        exported(PLAIN, "fp16", kernel)
    assert "autocast" in exported(PLAIN, "bf16", kernel)


@pytest.mark.parametrize("option", ["", "--no-heal"])
def test_a_cell_that_builds_a_model_which_needed_a_cure_is_refused(kernel, option):
    cell = "model = nn.Linear(2, 2)\nout = model(torch.full((2, 2), 1e6))"
    kernel.ok(f"%%amp fp16 {option}\n{cell}")
    assert "needed a cure" in kernel.run(f"%%amp export fp16\n{cell}").stderr


def test_an_optimizer_whose_weights_are_frozen_does_not_crash_the_scaler():
    setup = (
        SETUP
        + "model[0].requires_grad_(False)\nfirst, opt = (torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 2))"
    )
    plain, magic = both(PLAIN + "    first.step()\n    first.zero_grad()\n", "fp16", setup, loss_scale=1024)
    torch.testing.assert_close(results(plain), results(magic), rtol=0, atol=0)


def test_a_function_that_an_export_has_rewritten_can_be_exported_again():
    kernel = run("def train():\n" + "".join(f"    {line}\n" for line in PLAIN.splitlines()), run(SETUP))
    run(exported("train()", "fp16", kernel), kernel)
    code = exported("train()", "bf16", kernel)
    assert "bfloat16" in code and "scaler" not in code


def test_a_refusal_says_when_the_option_came_from_the_default():
    with pytest.raises(AmpError, match="kernel's default"):
        export(PLAIN, plan_for("bf16", keep_fp32="head"), from_default=["keep_fp32"])
