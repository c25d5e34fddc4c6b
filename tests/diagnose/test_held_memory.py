"""What amp_nb keeps in order to explain a fault costs the cell no memory, during it or afterwards."""

import gc
import weakref

import pytest
import torch
from torch import nn

import amp_nb
from tests.support.cells import loop, run_cell
from tests.support.faulty_cells import run_uncured


@pytest.mark.parametrize("line", ["fp32", "bf16", "fp16"])
def test_accumulating_keeps_one_batch_alive(line):
    cell = """
        model, seen, most = nn.Linear(4, 1), [], 0
        for _ in range(6):
            x = torch.randn(2, 4)
            seen.append(ref(x))
            model(x).sum().backward()
            most = max(most, sum(each() is not None for each in seen))
    """
    assert run_cell(line, cell, ref=weakref.ref)["most"] == 1


@pytest.mark.parametrize("call", ["model(batch())", "model(input=batch())", "model(batch() * gain)"])
def test_a_large_input_is_freed_as_soon_as_it_would_be_without_us(call):
    cell = f"""
        def batch():
            seen.append(ref((x := torch.randn(512, 64)).untyped_storage()))
            return x

        model, seen, gain = nn.Linear(64, 1), [], torch.ones((), requires_grad=True)
        for _ in range(3):
            model.zero_grad()
            {call}.mean().backward()
            assert seen[-1]() is None
    """
    assert run_cell("bf16", cell, ref=weakref.ref).failure is None


def test_an_input_does_not_keep_the_graph_behind_it():
    cell = """
        encoder, decoder = nn.Linear(4, 4), nn.Linear(4, 1)
        hidden = encoder(torch.ones(1, 4)).exp()
        saved = ref(hidden.untyped_storage())  # exp keeps its result for backward
        decoder(hidden + 1)
        del hidden
        assert saved() is None
    """
    assert run_cell("fp32", cell, ref=weakref.ref).failure is None


LARGE = "model, x = nn.Sequential(nn.Linear(64, 2), nn.Linear(2, 1)), torch.rand(1024, 64) * 1e5\n"


def test_a_slice_of_a_large_tensor_that_the_cell_holds_is_replayed():
    fault = run_uncured("fp16", LARGE, loop(1, loss="model(x[512:]).mean()")).fault
    assert (fault["verdict"], fault["module"]) == ("precision", "0")


def test_a_freed_batch_is_said_to_be_gone_and_the_next_step_names_the_op():
    growing = "model(x * (1 if step > 1 else 1e-5)).mean()"
    first = run_uncured("fp16", LARGE, loop(2, loss=growing)).fault
    assert first["verdict"] == "unknown" and "had been freed" in first["cause"]
    later = run_uncured("fp16", LARGE, loop(4, loss=growing)).fault
    assert (later["verdict"], later["module"], later["op"]) == ("precision", "0", "cast")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("factors", [[torch.nan] * 3, [1, 1, 1e9], [0, 0, 0], [1, 1, 1]])
def test_del_frees_the_model_while_its_run_is_still_held(precision, factors):
    model = nn.Linear(4, 1)
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1), weakref.ref(model.weight)
    with amp_nb.amp(precision, quiet=True) as run:
        for factor in factors:
            optimizer.zero_grad()
            (model(torch.randn(2, 4)).sum() * factor).backward()
            optimizer.step()
    del model, optimizer
    gc.collect()
    assert weight() is None and run.report.steps == 3
