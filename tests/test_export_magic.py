"""What `%%amp export` shows, offers and writes."""

from types import SimpleNamespace

import pytest
from export_support import PLAIN, SETUP, plan_for, run

from amp_nb.errors import AmpError
from amp_nb.notebook import export as notebook_export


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
        session.export("mystery()", output=file, force=True)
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
