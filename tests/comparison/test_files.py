"""Whatever a trial does to files, they are afterwards as they were."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch

import amp_nb
from amp_nb.comparison.files import journal
from tests.support import codes, mlp, regression, train


def picture(folder):
    def state(path):
        found = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        return path.is_dir() or (path.read_bytes(), found.st_mtime_ns, found.st_ino, found.st_mode)

    return {str(path.relative_to(folder)): state(path) for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old/deep").mkdir(parents=True)
    Path("empty").mkdir()
    for name in ("best.pt", "log.txt", "a.npy", "gone", "script.pt", "w.safetensors", "old/deep/1", "moved"):
        Path(name).write_text(f"the user's {name}\n")
    Path("latest").symlink_to("best.pt")
    return tmp_path


def do_everything():
    assert not Path("new").exists() and Path("gone").exists()  # each trial starts from the same files
    value = torch.rand(3)
    torch.save(value, "latest")
    assert torch.equal(torch.load("best.pt", mmap=True), value)
    np.save("a.npy", value.numpy())
    assert np.load("a.npy").tolist() == value.tolist()
    with open("log.txt", "a") as log:
        log.write("more\n")
    assert Path("log.txt").read_text() == "the user's log.txt\nmore\n"
    with pytest.raises(FileExistsError):
        Path("moved").touch(exist_ok=False)
    remove("gone")
    os.makedirs("new/deeper")
    shutil.move("moved", "new/deeper")
    assert Path("new/deeper/moved").read_text() == "the user's moved\n"
    shutil.copytree("old", "new/copy")
    Path("old/deep/1").write_text("changed")
    shutil.rmtree("old")
    Path("new").rename("old")
    Path("empty").rmdir()
    Path("latest").unlink()
    with tempfile.NamedTemporaryFile("w", delete=False) as draft:
        draft.write("draft")
    shutil.move(draft.name, "script.pt")
    threading.Thread(target=lambda: (time.sleep(0.05), torch.save(value, "late.pt"))).start()
    assert not Path("gone").exists() and sorted(os.listdir("old")) == ["copy", "deeper"]


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_files_are_put_back(folder, ending):
    model, before = mlp(), picture(folder)

    def work():
        do_everything()
        if ending:
            raise ending
        train(model, *regression(), 9)

    if ending:
        with pytest.raises(ending):
            amp_nb.compare(work, "bf16", steps=3)
    else:
        result = amp_nb.compare(work, "bf16", steps=3)
        assert [run.error for run in result.runs] == [None, None]
        assert codes(result) & {"files-put-back", "not-undone"} == {"files-put-back"}
    assert picture(folder) == before
    assert remove is os.remove and type(remove) is type(len)
    assert not list(Path(tempfile.gettempdir()).glob(".amp_nb-originals-*/*best.pt"))


def test_safetensors_and_save_pretrained(folder):
    transformers = pytest.importorskip("transformers")
    from safetensors.torch import load_file, save_file

    config = transformers.BertConfig(
        vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = transformers.BertModel(config)
    model.save_pretrained("saved")
    before = picture(folder)

    def work():
        model.pooler.dense.bias.data += 1
        save_file({"one": torch.ones(1)}, "w.safetensors")
        assert load_file("w.safetensors")["one"] == 1
        for name in ("saved", "fresh"):
            model.save_pretrained(name)
        assert transformers.BertModel.from_pretrained("saved").pooler.dense.bias[0] == 1

    assert amp_nb.compare(work, "fp32").runs[0].error is None
    assert picture(folder) == before


def test_a_parquet_file(folder):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    before = picture(folder)
    result = amp_nb.compare(lambda: pandas.DataFrame({"a": [1]}).to_parquet("log.txt"), "fp32")
    assert (result.runs[0].error, picture(folder)) == (None, before)


def test_files_that_stay_open(folder):
    logger = logging.getLogger("a trial")

    def work():
        print("from a trial", file=log)
        logger.addHandler(logging.FileHandler("trial.log"))
        logger.warning("from a trial")

    with open("log.txt", "a") as log:
        amp_nb.compare(work, "bf16")
        log.write("afterwards\n")
    assert Path("log.txt").read_text() == "the user's log.txt\nafterwards\n"
    assert not logger.handlers and not Path("trial.log").exists()


def test_what_a_shell_does_is_said_beforehand_and_costs_no_file(folder, capsys):
    os.utime("moved", (0, 0))

    def work():
        print("the trial begins", file=sys.stderr)
        os.mkdir("new")
        os.system("echo more >> log.txt ; mv moved new")

    result = amp_nb.compare(work, "fp32", quiet=True)
    said = capsys.readouterr().err
    assert said.index("shell command") < said.index("the trial begins")
    assert any("log.txt, moved changed" in each.message for each in result.findings)
    assert Path("new/moved").read_text() == "the user's moved\n"


def test_a_download_cache_keeps_what_a_trial_put_there(folder, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(folder / "caches" / "hf"))
    amp_nb.compare(lambda: (os.makedirs("caches/hf"), Path("caches/hf/model").touch()), "fp32")
    assert Path("caches/hf/model").exists()


def test_files_come_back_when_the_kernel_is_killed(folder):
    before = picture(folder)
    dies = (
        "import os, runpy, sys\n"
        "journal = runpy.run_path(sys.argv[1])['Journal']()\n"
        "for name in ('best.pt', 'new.pt'):\n"
        "    journal.set_aside(os.path.realpath(name), False)\n"
        "    open(name, 'w').write('from a trial')\n"
        "os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-I", "-c", dies, journal.__file__]).returncode == 9
    deadline = time.monotonic() + 60
    while Path("best.pt").read_text() == "from a trial" and time.monotonic() < deadline:
        time.sleep(0.05)
    assert picture(folder) == before


def test_a_notebooks_own_open_and_stop(kernel):
    (kernel.folder / "notes.txt").write_text("mine")
    cell = "open('notes.txt', 'w').write('x')\nprint('written', flush=True)\nimport time; time.sleep(60)"
    reply = kernel.run(f"%%amp compare\n{cell}", interrupt_on="written")
    assert (reply.error, (kernel.folder / "notes.txt").read_text()) == ("KeyboardInterrupt", "mine")
    assert "notes.txt was undone" in reply.text
