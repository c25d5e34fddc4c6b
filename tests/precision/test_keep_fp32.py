"""--keep-fp32 takes names, globs and classes, and says when one has no effect."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_nb
from tests.support import same_bits, weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(self.up(x))


class Net(nn.Module):
    def __init__(self, run_block=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks, self.head = (
            nn.Linear(4, 4),
            nn.ModuleList([Block(), Block()]),
            nn.Linear(4, 4),
        )
        self.run_block = run_block

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = self.run_block(block, x)
        return self.head(x)


X = torch.linspace(-1, 1, 12).view(3, 4)
UPS = {"blocks.0.up", "blocks.1.up"}


def warnings(run):
    return {each.code: each.message for each in run.report.warnings if each.code != "slow-hardware"}


def fp32_linears(run):
    return {each.name for each in run.report.modules if each.type == "Linear" and each.dtype == "float32"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("head", {"head"}),
        ("model.head", {"head"}),
        ("blocks.1", {"blocks.1.up"}),
        ("blocks[1].up", {"blocks.1.up"}),
        ("blocks", UPS),
        ("blocks.*.up", UPS),
        ("up", UPS),
        ("Block", UPS),
        (Block, UPS),
        ("stem,head", {"stem", "head"}),
        (["stem", "h*d"], {"stem", "head"}),
        *((each, {"stem", "head", *UPS}) for each in ("nn.Linear", "torch.nn.Linear", "model", "Net", "*")),
    ],
)
def test_what_a_pattern_keeps(pattern, expected):
    model = Net()
    with amp_nb.amp("bf16", keep_fp32=pattern, quiet=True) as run:
        model(X).sum().backward()
    assert fp32_linears(run) == expected and not warnings(run)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_equals_the_hand_written_form(device):
    model, x = Net().to(device), X.to(device)
    with amp_nb.amp("bf16", keep_fp32="head", device=device, quiet=True):
        kept = model(x)
    with torch.autocast(device, torch.bfloat16):
        hidden = model.blocks[1](model.blocks[0](model.stem(x)))
    assert torch.equal(kept, model.head(hidden.float()))


def test_a_path_wins_over_the_end_of_a_longer_one():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
    with amp_nb.amp("bf16", keep_fp32="0", quiet=True) as run:
        model(X)
    assert fp32_linears(run) == {"0"}


def test_parts_that_the_cell_calls_itself_are_kept():
    model = Net()
    with amp_nb.amp("bf16", keep_fp32="blocks", outputs="raw", quiet=True):
        assert (model.blocks[0].up(X).dtype, model.stem(X).dtype) == (torch.float32, torch.bfloat16)


def test_a_module_that_joins_later_and_a_copy_are_kept():
    model = Net()
    with amp_nb.amp("bf16", keep_fp32="head", outputs="raw", quiet=True):
        model(X)
        model.head = nn.Linear(4, 3)
        twin = copy.deepcopy(model)
        assert model(X).dtype == twin(X).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert model(X).dtype == twin(X).dtype == torch.bfloat16


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("pattern", ["blocks.0.up", "Block", "Net"])
def test_a_checkpoint_recomputes_the_same(pattern, reentrant):
    results = []
    for model in (Net(), Net(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))):
        with amp_nb.amp("bf16", keep_fp32=pattern, quiet=True):
            model(X).square().sum().backward()
        results.append({name: each.grad for name, each in model.named_parameters()})
    assert same_bits(*results)


def test_a_wholly_kept_model_trains_as_in_fp32():
    model, twin = Net(), Net()
    with amp_nb.amp("fp16", keep_fp32="Net", quiet=True):
        model(X).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    twin(X).square().sum().backward()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    assert same_bits(weights(model), weights(twin))


@pytest.mark.parametrize(
    ("pattern", "nearest"), [("haed", "head"), ("layernorm", "LayerNorm"), ("block.1", "blocks.1")]
)
def test_no_match_names_the_nearest(pattern, nearest):
    model = Net()
    with amp_nb.amp("bf16", keep_fp32=[pattern, "stem"], quiet=True) as run:
        model(X)
    assert (
        f"{pattern} matches no module. The nearest names are {nearest}"
        in warnings(run)["keep-fp32-unmatched"]
    )


def test_no_match_is_told_while_the_loop_runs_and_taken_back_for_a_later_model():
    model = Net()
    with amp_nb.amp("bf16", keep_fp32="Bilinear", quiet=True) as run:
        for _ in range(3):
            model(X)
        assert "keep-fp32-unmatched" in warnings(run)
        nn.Bilinear(4, 4, 1)(X, X)
    assert not warnings(run)


def test_a_module_that_is_never_called_is_told():
    model = nn.MultiheadAttention(4, 1)
    with amp_nb.amp("bf16", keep_fp32="out_proj", quiet=True) as run:
        model(X, X, X)
    assert "Name the module around it" in warnings(run)["keep-fp32-ineffective"]


@pytest.mark.parametrize("whole_function", [False, True])
def test_compiled_code_is_either_kept_or_told(whole_function):
    model = Net()
    compiled = torch.compile((lambda x: model(x)) if whole_function else model, backend="eager")
    with amp_nb.amp("bf16", keep_fp32="head", outputs="raw", quiet=True) as run:
        dtype = compiled(X).dtype
    assert (dtype == torch.float32) != ("torch.compile" in warnings(run).get("keep-fp32-ineffective", ""))


def test_a_compiled_model_can_be_kept_whole():
    model = torch.compile(Net(), backend="eager")
    with amp_nb.amp("bf16", keep_fp32="Net", outputs="raw", quiet=True) as run:
        assert model(X).dtype == torch.float32
    assert not warnings(run)
