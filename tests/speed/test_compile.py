import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_nb
from tests.support import codes, mlp, regression, train, unavoidable_warnings, warning_codes, weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Backend:
    """Counts the graphs that are compiled, and their runs."""

    def __init__(self):
        self.graphs, self.calls = [], 0

    def __call__(self, graph, inputs):
        self.graphs.append(graph.code)
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def counted(*args):
            self.calls += 1
            return compiled(*args)

        return counted


def trained(model, precision):
    with amp_nb.amp(precision, loss_scale=256) as run:
        train(model, *regression(), 4)
    return run.report


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_stays_compiled_in_one_graph(precision, in_place):
    eager, model, backend = Net(), Net(), Backend()
    trained(eager, precision)
    compiled = (
        model.compile(backend=backend, fullgraph=True) or model
        if in_place
        else torch.compile(model, backend=backend, fullgraph=True)
    )
    report = trained(compiled, precision)
    assert (len(backend.graphs), backend.calls) == (1, 4)
    assert (report.precision, report.steps, report.modules[0].type) == (precision, 4, "Net")
    torch.testing.assert_close(weights(model), weights(eager), rtol=0, atol=2e-3)
    trained(compiled, precision)
    assert len(backend.graphs) == 1


def test_a_model_compiled_inside_a_run_is_fp32_after_it():
    model, (x, _) = Net(), regression()
    with amp_nb.amp("bf16"):
        compiled = torch.compile(model, backend="aot_eager")
        compiled(x)
    assert torch.equal(compiled(x), model(x))


def test_a_compiled_step_trains_and_no_graph_holds_the_scale():
    eager, model, backend, (x, y) = Net(), Net(), Backend(), regression()
    trained(eager, "fp16")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=backend)
    def step():
        optimizer.zero_grad()
        with torch.no_grad():
            model(x)
        F.mse_loss(model(x), y).backward()
        optimizer.step()

    with amp_nb.amp("fp16", loss_scale=256) as run:
        for _ in range(4):
            step()
    torch.testing.assert_close(weights(model), weights(eager), rtol=0, atol=2e-3)
    assert (run.report.precision, run.report.steps) == ("fp16", 4)
    assert run.report.timed_steps > 0
    assert len(backend.graphs) == len(set(backend.graphs))
    assert not any("256" in code for code in backend.graphs)


def test_the_compile_option_compiles_and_leaves_the_model_alone(monkeypatch):
    eager, model, backend, compile_ = Net(), Net(), Backend(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda module: compile_(module, backend=backend))
    trained(eager, "bf16")
    attributes = set(vars(model))
    with amp_nb.amp("bf16", compile=True) as run:
        train(model, *regression(), 4)
    assert (len(backend.graphs), backend.calls, len(run.report.modules)) == (1, 3, 5)
    assert set(vars(model)) == attributes
    torch.testing.assert_close(weights(model), weights(eager), rtol=0, atol=2e-3)


def test_a_model_that_does_not_compile_still_trains(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda module: compile_(module, backend=broken))
    with amp_nb.amp("fp32", compile=True) as run:
        loss = train(Net(), *regression())
    assert loss == train(Net(), *regression())
    assert "compile-failed" in codes(run.report)


@pytest.mark.real_gpu("Triton")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_inductor_on_cuda(precision):
    (x, y), losses = (each.cuda() for each in regression()), []
    for options in ({"compile": True}, {}):
        with amp_nb.amp(precision, device="cuda", **options) as run:
            losses.append(train(Net().cuda(), x, y, 10))
        assert warning_codes(run.report) == unavoidable_warnings(precision)
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
