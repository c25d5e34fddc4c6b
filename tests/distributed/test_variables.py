"""What travels to a worker and back, and which loops are split. A second namespace plays the worker."""

import linecache
import sys

import pytest
import torch

from amp_nb.distributed.changes import Before, apply, load_edits
from amp_nb.distributed.loops import is_training_loop
from amp_nb.distributed.serialization import Unpacker
from amp_nb.distributed.variables import Needs

IMPORTS = "import collections, functools, numpy, pandas, random, torch\nfrom torch import nn\n"


@pytest.fixture
def elsewhere(tmp_path):
    def run(setup, cell):
        kernel, worker = {"__name__": "__main__"}, {"__name__": "__main__"}
        exec(IMPORTS + setup, kernel)
        code = compile(cell, "cell", "exec")
        needs = Needs(code, kernel)
        needs.packer.write(tmp_path / "out")
        unpacker = Unpacker(tmp_path / "out", worker)
        variables, (objects, _) = unpacker.load(), unpacker.load()
        worker.update(variables)
        before = Before(worker, objects, unpacker.tensors, tmp_path / "out")
        exec(code, worker)
        before.pack(before.edits(), None)[0].write(tmp_path / "back")
        apply(load_edits(tmp_path / "back", kernel, needs.objects, 0)[0], kernel)
        return kernel

    return run


@pytest.mark.parametrize(
    "model",
    [
        "nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))",
        "nn.LSTM(2, 2)",
        "nn.LazyBatchNorm1d()",
        "nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2))",
        "torch.compile(nn.Linear(2, 2), backend='eager')",
    ],
)
def test_a_model_ends_as_if_it_had_trained_here(elsewhere, model):
    setup = f"""
torch.manual_seed(0)
model = alias = {model}
optimizer, x = torch.optim.Adam(model.parameters(), lr=0.1), torch.randn(3, 2)
"""
    cell = "model(x)[0].sum().backward(); optimizer.step(); model.eval()"
    here = {}
    exec(IMPORTS + setup + cell, here)
    there = elsewhere(setup, cell)
    assert there["model"] is there["alias"] and not there["model"].training
    for namespace in (here, there):
        exec(f"optimizer.zero_grad(); {cell}", namespace)
    torch.testing.assert_close(there["model"].state_dict(), here["model"].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("setup", "cell", "holds"),
    [
        ("a = b = {'x': [1]}", "a['x'].append(2); a['y'] = a", "b['x'] == [1, 2] and b['y'] is b"),
        ("a = b = collections.deque([1], 2)", "a.extend([2, 3])", "list(b) == [2, 3]"),
        ("a = torch.zeros(4); b = a[:2]", "a.data += 1", "b.tolist() == [1, 1]"),
        (
            "a = []",
            "class B:\n def __reduce__(self): return int, ('x',)\nb = B(); a.append(1)",
            "a == [1] and 'b' not in globals()",
        ),
        ("a = []", "import tqdm; b = tqdm.tqdm([1]); a += b", "a == [1] and 'b' not in globals()"),
        ("a = 1", "del a", "'a' not in globals()"),
        (
            "a = b = pandas.DataFrame({'x': [1]})",
            "a['y'] = 2",
            "a.shape == (1, 2) and b.values.shape == b.shape",
        ),
        ("a = b = numpy.ones(3)", "total = a.sum()", "a is b and total == 3"),
        ("a = torch.Generator()", "a.manual_seed(5)", "a.initial_seed() == 5"),
        ("n = 0\ndef count():\n global n; n += 1", "count(); count()", "n == 2 and not count() and n == 3"),
        ("class A: pass\na = b = A()", "a.x = A()", "type(b.x) is A"),
        ("a = []; add = functools.partial(list.append, a)", "add(1)", "a == [1]"),
        ("a = []; add = (lambda log: lambda x: log.append(x))(a)", "add(1)", "a == [1]"),
        ("a = []\nclass A:\n def __init__(self): a.append(1)", "A()", "a == [1]"),
        (
            "class A:\n def __reduce__(self): return A, (), dict(vars(self))\na = A(); a.x = numpy.zeros(1)",
            "a.x += 1",
            "a.x[0] == 1",
        ),
        ("class A: pass\na = {A(): 0}", "a[next(iter(a))] += 1", "list(a.values()) == [1]"),
        ("import matplotlib.figure; a = matplotlib.figure.Figure()", "a.set_gid(7)", "a.get_gid() == 7"),
        ("a = b = nn.Linear(2, 2)", "a.double().requires_grad_(False)", "b.bias.dtype is torch.float64"),
    ],
)
def test_changes_come_back(elsewhere, setup, cell, holds):
    assert eval(holds, elsewhere(setup, cell))


def test_only_what_the_cell_uses_is_sent(elsewhere):
    setup = "a = b = c = 1; f = (x for x in 'cannot be sent')\ndef uses(c): return b + c"
    kernel = elsewhere(setup, "sent = {*globals()}; f = uses(2).real; print(f)")
    assert ({name for name in kernel["sent"] if name[0] != "_"}, kernel["f"]) == ({"uses", "b"}, 3)


@pytest.mark.parametrize(
    ("body", "trains"),
    [
        ("loss.backward(); optimizer.step()", True),
        ("loss.backward()\n    if due: optimizer.step()", True),
        ("train_step()", True),
        ("loss.backward(); w -= 0.1 * w.grad", True),
        ("loss.backward(); maps.append(x.grad)", False),
        ("if training: loss.backward(); optimizer.step()", False),
        ("if evaluating: continue\n    loss.backward(); optimizer.step()", False),
        ("total += model(x)", False),
    ],
)
def test_a_loop_is_split_only_if_it_is_sure_to_train(monkeypatch, body, trains):
    source = f"def train_step():\n    loss.backward(); optimizer.step()\nfor x in loader():\n    {body}\n"
    filename, seen = f"<{body}>x", []
    monkeypatch.setitem(linecache.cache, filename, (0, None, source.splitlines(True), filename))
    namespace = {"loader": lambda: seen.append(is_training_loop(sys._getframe(1))) or ()}
    exec(compile(source, filename, "exec"), namespace)
    assert seen == [trains]
