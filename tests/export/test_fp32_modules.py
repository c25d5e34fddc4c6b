"""The export writes pins, cures and protected modules, and its code needs nothing of amp_nb."""

import pytest
import torch

from amp_nb.export import export
from amp_nb.spec.report import Protected, Report
from amp_nb.state.carried import Carried, carried_by, carry
from tests.support.export import PLAIN, SETUP, exported, exported_after_a_run, plan_for, results, run

BLOCKS = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm = nn.ModuleList([nn.Linear(4, 4)]), nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(x + self.layers[0](x) * 0.7)

model = nn.Sequential(nn.Linear(4, 4), Block(), Block(), nn.Linear(4, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
"""
LOUD = """
class Loud(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.head = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4)
        self.up.weight.data *= 1e6

    def forward(self, x):
        return self.head(self.norm(self.up(x)))
"""
BUILD = "torch.manual_seed(0)\nmodel = Loud()\nopt = torch.optim.SGD(model.parameters(), lr=0.1)\n"
IN_MAIN = (
    "def main():\n" + "".join(f"    {line}\n" for line in (BUILD + PLAIN).splitlines()) + "    return loss\n"
)


@pytest.mark.parametrize("cell", [PLAIN, PLAIN + "done = id(model) and 1"], ids=["standard", "other"])
@pytest.mark.parametrize(
    "pins",
    [
        {"keep_fp32": "0"},
        {"keep_fp32": "model.1,norm"},
        {"keep_fp32": "nn.LayerNorm", "fp32_ops": "Block"},
        {"fp32_ops": "model[2]"},
    ],
    ids=str,
)
def test_a_pin_gives_the_magics_weights(cell, pins):
    code, magic = exported_after_a_run(cell, "bf16", SETUP + BLOCKS, heal=False, **pins)
    plain = results(run(code, run(SETUP + BLOCKS)))
    torch.testing.assert_close(plain, results(magic), rtol=0, atol=0)
    unpinned = results(run(exported(cell, "bf16", run(SETUP + BLOCKS), heal=False), run(SETUP + BLOCKS)))
    assert not torch.equal(plain["model.0.weight"], unpinned["model.0.weight"])


@pytest.mark.parametrize("known_from", ["the model", "the report"])
def test_a_protected_module_runs_its_own_code_in_fp32_and_its_children_in_16_bits(known_from):
    kernel, paths, history, seen = run(SETUP + BLOCKS), ("1", "3"), [], {}
    if known_from == "the model":
        carry(kernel["model"], Carried(protected=paths))
    else:
        del kernel["model"], kernel["opt"]
        history = [
            Report("bf16", "cpu", protected=tuple(Protected(f"model.{each}", "sum") for each in paths))
        ]
    code = export(PLAIN, plan_for("bf16"), kernel, history=history).code
    fresh = run(SETUP + BLOCKS)
    for path, module in fresh["model"].named_modules():
        module.register_forward_pre_hook(
            lambda *_, path=path: seen.update({path: torch.is_autocast_enabled("cpu")})
        )
    run(code, fresh)
    assert {path for path, is_lowered in seen.items() if not is_lowered} == set(paths)
    assert seen["1.layers.0"] and seen["2"]


def test_a_cure_is_written_only_for_its_precision_and_unless_no_heal():
    _, kernel = exported_after_a_run(PLAIN, "fp16", SETUP + LOUD + BUILD)
    assert carried_by(kernel["model"].up).cures
    assert "model.up" in exported(PLAIN, "fp16", kernel)
    assert "model.up" not in exported(PLAIN, "bf16", kernel) + exported(PLAIN, "fp16", kernel, heal=False)


@pytest.mark.parametrize(
    ("cell", "pin"),
    [
        (BUILD + PLAIN, ""),
        (BUILD + PLAIN, "--keep-fp32 up --keep-fp32 norm"),
        (IN_MAIN + "loss = main()\n", ""),
    ],
    ids=["cured", "pinned", "in a function"],
)
def test_an_edited_cell_whose_model_overflows_trains_as_under_the_magic(kernel, cell, pin):
    kernel.ok(SETUP + LOUD + "globals().pop('model')")
    kernel.ok(f"%%amp fp16 --loss-scale 64 {pin}\n{cell}")
    wanted = kernel.get("loss.item()")
    edited = cell + "edited = True\n"
    cured, bare = (
        kernel.ok(f"%%amp export fp16 --loss-scale 64 {option}\n{edited}").payloads[0]["text"]
        for option in ("", "--no-heal")
    )
    assert "amp_nb" not in cured
    assert run(cured, run(SETUP + LOUD))["loss"].item() == pytest.approx(wanted, abs=2e-3)
    assert run(bare, run(SETUP + LOUD))["loss"].isnan()
