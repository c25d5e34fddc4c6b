"""What `%%amp export` shows, offers and writes."""

from types import SimpleNamespace

import pytest

from amp_nb.notebook import export as notebook_export
from amp_nb.spec.errors import AmpError
from tests.support.export import PLAIN, SETUP, plan_for, run


@pytest.fixture
def session(monkeypatch):
    offered, shown = [], []
    shell = SimpleNamespace(user_ns=run(SETUP), set_next_input=lambda code, replace: offered.append(code))
    monkeypatch.setattr(notebook_export, "display", lambda bundle, raw: shown.append(bundle))

    def export(body=PLAIN, output=None, force=False, **options):
        notebook_export.export_cell(shell, body, plan_for("fp16", **options), output and str(output), force)

    return SimpleNamespace(export=export, offered=offered, shown=shown)


def test_the_diff_keeps_markup_as_text(session):
    session.export(PLAIN + "# <script>alert(1)</script>")
    (bundle,) = session.shown
    assert "-    loss.backward()\n" in bundle["text/plain"]
    assert "+    scaler.scale(loss).backward()\n" in bundle["text/plain"]
    assert "&lt;script&gt;" in bundle["text/html"]
    assert "<script>" not in bundle["text/html"]


def test_a_file_is_replaced_only_when_asked(session, tmp_path):
    file = tmp_path / "train.py"
    file.write_text("mine")
    with pytest.raises(AmpError, match="--force"):
        session.export(output=file)
    with pytest.raises(AmpError, match="Line 2"):
        session.export("amp_nb.history()", output=file, force=True)
    assert file.read_text() == "mine"
    session.export(output=file, force=True)
    assert "scaler.update()" in file.read_text()
    assert not session.offered


@pytest.mark.parametrize(
    "name, words", [("", "folder"), ("no/train.py", "Cannot write"), ("a.ipynb", "a.py")]
)
def test_bad_paths(session, tmp_path, name, words):
    with pytest.raises(AmpError, match=words):
        session.export(output=tmp_path / name, force=True)


def test_a_script_comes_with_its_command(session, tmp_path):
    session.export(SETUP + PLAIN, output=tmp_path / "my train.py", nproc=2)
    assert f"--nproc-per-node 2 '{tmp_path}/my train.py'" in session.shown[0]["text/plain"]


def test_in_a_real_kernel_the_offered_cell_trains_as_the_magic_does(kernel):
    kernel.ok("def forward(x):\n    return model(x)\nplain_call = nn.Module.__call__")
    cell = PLAIN.replace("model(x)", "forward(x)") + "len(x)"
    weights = "[p.tolist() for p in model.parameters()]"
    kernel.ok(SETUP)
    untrained = kernel.get(weights)
    kernel.ok("%%amp fp16 --loss-scale 1024\n" + cell)
    trained = kernel.get(weights)
    reply = kernel.ok("%%amp export fp16 --loss-scale 1024\n" + cell)
    assert kernel.get(weights) == trained and "text/html" in reply.frames[-1]
    kernel.ok(SETUP)
    code = reply.payloads[0]["text"]
    assert kernel.ok(code).value == "4"
    assert kernel.get(weights) == trained != untrained
    assert kernel.run(code.replace("len(x)", "1 / 0")).error == "ZeroDivisionError"
    assert kernel.get("nn.Module.__call__ is plain_call")


def test_in_a_real_kernel_a_script_gets_the_class_of_an_earlier_cell(kernel):
    kernel.ok("class Net(nn.Linear):\n    def forward(self, x):\n        return super().forward(x)")
    cell = SETUP.replace("nn.Linear(8, 3)", "Net(8, 3)") + PLAIN
    kernel.ok("%%amp export bf16 --device cuda --nproc 2 -o exported.py --force\n" + cell)
    assert "class Net(nn.Linear):" in (kernel.folder / "exported.py").read_text()


def test_in_a_real_kernel_a_refusal_counts_the_magic_as_line_1(kernel):
    reply = kernel.run("%%amp export fp16\nx = 1\namp_nb.history()")
    assert reply.status == "error"
    assert "Line 3 cannot be exported" in reply.stderr + reply.traceback
